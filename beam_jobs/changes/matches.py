"""Which lines of a user's list or table have found a row."""

import numpy as np


class Matches:
    def __init__(self, lines: int) -> None:
        self._owners = np.zeros(lines, np.uint8)  # The split of each line's row, numbered from 1.
        self._sources: list[str] = []
        self._shared: tuple[str, str] | None = None

    def add(self, source: str, lines: np.ndarray) -> None:
        if source not in self._sources:
            self._sources.append(source)
        number, owners = min(self._sources.index(source) + 1, 255), self._owners[lines]
        if len(others := owners[(owners != 0) & (owners != number)]):
            self._shared = self._sources[others[0] - 1], source
        self._owners[lines] = number

    def unmatched(self) -> np.ndarray:
        return np.flatnonzero(self._owners == 0)

    def shared(self) -> list[str]:
        """A warning, where a key names a row in each of two splits, as row numbers do."""
        text = "Some keys are in both {} and {}, and the change applies to both. To choose one, pass --split."
        return [text.format(*self._shared)] if self._shared else []
