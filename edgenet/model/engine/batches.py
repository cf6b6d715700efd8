"""Finds out at warm-up which stages gain from taking several tokens at once on this processor."""

import math
import time
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgenet.fabric.wire.tensors import Tensors
from edgenet.model.engine.process import RunFailed
from edgenet.model.engine.stages import Engine

SIZES = (2, 4, 8)
# A batch size is used if a token takes at most PAYS of its time alone. A share above GAINS ends the search.
PAYS, GAINS = 0.8, 0.95
# A faster stage is not a node's bottleneck, and is not batched.
LEAST_STAGE_MS = 1.0
LEAST_ROUNDS, TIMING_S = 3, 0.05
# The rounding difference that batching may cause: in a confidence, and as a share of a tensor's largest value.
TOLERANCE = 1e-4


def batch_costs(engine: Engine, held: Collection[int]) -> list[dict[int, float]]:
    """For each stage, maps each worthwhile batch size to its time as a multiple of one token's time."""
    can_batch = engine.manifest.is_plain_classifier and engine.max_batch >= max(SIZES)
    return [
        _costs(engine, stage) if can_batch and stage in held and ms >= LEAST_STAGE_MS else {}
        for stage, ms in enumerate(engine.stage_ms)
    ]


def _costs(engine: Engine, stage: int) -> dict[int, float]:
    example, costs = engine.examples[stage], {}
    tokens = [{name: _varied(array, shift) for name, array in example.items()} for shift in range(max(SIZES))]
    try:
        for size in SIZES:
            multiple = _multiple(engine, stage, tokens[:size])
            if multiple > GAINS * size:
                break
            if multiple <= PAYS * size:
                costs[size] = multiple
        return costs if costs and _keeps_rows_apart(engine, stage, tokens[: max(costs)]) else {}
    except (RunFailed, MemoryError):  # Most often, the file fixes its batch at one.
        return {}


def _varied(array: NDArray[Any], shift: int) -> NDArray[Any]:
    """Returns other values with another range, because dynamic quantisation depends on the range."""
    return np.asarray(np.roll(array, shift) * (1 - shift / 16), array.dtype)


def _multiple(engine: Engine, stage: int, batch: Sequence[Tensors]) -> float:
    """Returns the batch's time over one token's time. The runs alternate, so that a slow moment favours neither."""
    alone, together, rounds, until = math.inf, math.inf, 0, time.perf_counter() + TIMING_S
    while (rounds := rounds + 1) <= LEAST_ROUNDS or time.perf_counter() < until:
        started = time.perf_counter()
        engine.run_batch(stage, batch)
        between = time.perf_counter()
        engine.run(stage, batch[0])
        together, alone = min(together, between - started), min(alone, time.perf_counter() - between)
    return together / alone


def _keeps_rows_apart(engine: Engine, stage: int, batch: Sequence[Tensors]) -> bool:
    """Whether each answer is independent of the other tokens in its batch. Dynamic quantisation breaks that."""
    for tensors, (passed, verdict) in zip(batch, engine.run_batch(stage, batch), strict=True):
        own_passed, own_verdict = engine.run(stage, tensors)
        if verdict and own_verdict and abs(verdict.confidence - own_verdict.confidence) > TOLERANCE:
            return False
        for name, own in own_passed.items():
            limit = TOLERANCE * float(np.abs(own).max(initial=0))
            if own.shape != passed[name].shape or not np.allclose(passed[name], own, rtol=0, atol=limit):
                return False
    return True
