"""95% confidence intervals. SciPy has them too, but would double the size of an agent's install."""

import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np

_Z = statistics.NormalDist().inv_cdf(0.975)


def wilson(hits: int, count: int) -> tuple[float, float] | None:
    """Returns the Wilson score interval of the proportion `hits / count`."""
    if not count:
        return None
    middle = (hits + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return round(max(0.0, middle - half), 6), round(middle + half, 6)


def half_width(values: Sequence[float]) -> float | None:
    """Returns half the width of the interval for the mean of several runs, by Student's t."""
    count = len(values)
    return _student(count - 1) * statistics.stdev(values) / math.sqrt(count) if count > 1 else None


@functools.cache
def _student(freedom: int) -> float:
    """Integrates the 97.5% quantile of t. With t = sqrt(freedom) * tan(a), a's density is cos(a) ** (freedom - 1)."""
    edges = np.linspace(0, math.pi / 2, 100_001)
    area = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, area / area[-1], edges[1:]))
