"""The actors of predistortion.toml. A token is one complex sample, and the amplifier is simulated.

The filter is a memory polynomial. It learns indirectly: the filter that turns what was heard back into what was sent
is the one to put in front of the amplifier.
"""

from collections.abc import Iterator

import numpy as np

BLOCK, TAPS, ORDERS = 1024, 3, (0, 2, 4)
FORGETTING = 0.5


def signal(blocks: int) -> Iterator[np.ndarray]:
    """OFDM symbols of 128 carriers. Each is periodic, so a sample's past wraps round."""
    chance = np.random.default_rng(0)
    for _ in range(blocks):
        carriers = np.zeros(BLOCK, complex)
        carriers[np.arange(-64, 64)] = np.exp(0.5j * np.pi * chance.integers(4, size=128))
        yield 22 * np.fft.ifft(carriers)


def amplifier(sent: np.ndarray) -> np.ndarray:
    smeared = 0.9 * sent + 0.1 * np.roll(sent, 1)
    return smeared * (1 - (0.25 - 0.15j) * np.abs(smeared) ** 2)


def _history(samples: np.ndarray) -> np.ndarray:
    return np.stack([np.roll(samples, lag) for lag in range(TAPS)], axis=1)


def _terms(history: np.ndarray) -> np.ndarray:
    return np.concatenate([history * np.abs(history) ** order for order in ORDERS], axis=1)


def predistort(wanted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _terms(_history(wanted)) @ weights


def configure(error_db: float) -> int:
    return int(np.interp(error_db, [-60, -30], [64, BLOCK]))


def split(sent: np.ndarray, heard: np.ndarray, samples: int) -> np.ndarray:
    return np.column_stack([sent, _history(np.asarray(heard))])[:samples]


def learn(examples: np.ndarray) -> np.ndarray:
    """One equation for each example: the terms of what was heard, and then what was sent."""
    return np.column_stack([_terms(examples[:, 1:]), examples[:, 0]])


class Update:
    def __init__(self) -> None:
        self.unchanged = np.eye(TAPS * len(ORDERS))[0]
        self.products = np.zeros((len(self.unchanged) + 1,) * 2, complex)

    def fire(self, equations: np.ndarray) -> np.ndarray:
        """Least squares, drawn slightly towards a filter that changes nothing."""
        self.products = FORGETTING * self.products + equations.conj().T @ equations
        left = self.products[:-1, :-1] + 1e-6 * np.eye(len(self.unchanged))
        return np.linalg.solve(left, self.products[:-1, -1] + 1e-6 * self.unchanged)


def meter(wanted: np.ndarray, heard: np.ndarray) -> float:
    return float(10 * np.log10(np.sum(np.abs(heard - wanted) ** 2) / np.sum(np.abs(wanted) ** 2)))


def report(error_db: float) -> dict[str, float]:
    return {"error_db": round(error_db, 2)}
