"""The parts of a peer's segment that tensors stand on."""

from bisect import bisect, bisect_left


class Spans(dict[int, int]):
    """Sizes by offset. No two overlap, or writing to one tensor would change another."""

    def __init__(self) -> None:
        self._starts: list[int] = []

    def add(self, start: int, size: int) -> bool:
        """False, with nothing added, if some of it is taken."""
        starts = self._starts
        index = bisect(starts, start)
        if index and (before := starts[index - 1]) + self[before] > start:
            return False
        if start in self or (index < len(starts) and starts[index] < start + size):
            return False
        starts.insert(index, start)
        self[start] = size
        return True

    def remove(self, start: int) -> None:
        del self[start], self._starts[bisect_left(self._starts, start)]
