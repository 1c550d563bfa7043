"""Adds up a prompt's hidden states as its chunks are committed, so that a preemption loses none and repeats none."""

import numpy as np

from jaxserve.core.pooling import Pooling, PoolingMode


class PooledStates:
    def __init__(self, pooling: Pooling, length: int) -> None:
        self._modes = pooling.modes
        self._whole = pooling.positions(length)
        self.remaining = self._whole  # the positions that have yet to come
        self._totals: dict[PoolingMode, np.ndarray] = {}  # in float64, where the order of a sum hardly shows

    def add(self, states: np.ndarray) -> None:
        """Takes `[tokens, width]` for the first of the remaining positions."""
        positions = np.array(self.remaining[: len(states)])
        self.remaining = self.remaining[len(states) :]
        for mode in dict.fromkeys(self._modes):
            if mode == "max":
                self._totals[mode] = np.maximum(self._totals.get(mode, -np.inf), states.max(axis=0))
            else:
                weighted = np.einsum("t,tw->w", self._weights(mode, positions), states)
                self._totals[mode] = self._totals.get(mode, 0) + weighted

    def _weights(self, mode: PoolingMode, positions: np.ndarray) -> np.ndarray:
        whole = self._whole
        match mode:
            case "cls" | "lasttoken":
                return np.where(positions == whole[0 if mode == "cls" else -1], 1.0, 0.0)
            case "weightedmean":
                return (positions + 1) / (len(whole) * (whole.start + whole.stop + 1) / 2)
        return np.full(len(positions), len(whole) ** (-1.0 if mode == "mean" else -0.5))

    def vector(self) -> bytes:
        """Returns the result in float32, once no position remains."""
        assert not self.remaining
        return np.concatenate([self._totals[mode] for mode in self._modes]).astype(np.float32).tobytes()
