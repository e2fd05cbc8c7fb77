"""The parts of a peer's segment that tensors stand on."""

from bisect import bisect_left

Span = tuple[int, int]


class Spans(list[Span]):
    """Sorted (offset, size) pairs. No two overlap, or writing to one tensor would change another.

    Each change is a single step, so an interrupt cannot leave it half done.
    """

    def add(self, start: int, size: int) -> bool:
        """False, with nothing added, if some of it is taken."""
        index = bisect_left(self, (start, 0))
        if index and sum(self[index - 1]) > start:
            return False
        if index < len(self) and self[index][0] < start + (size or 1):
            return False
        self.insert(index, (start, size))
        return True

    def has(self, start: int) -> bool:
        index = bisect_left(self, (start, 0))
        return index < len(self) and self[index][0] == start

    def take(self, start: int) -> Span | None:
        """Remove the one that starts there, if there is one."""
        index = bisect_left(self, (start, 0))
        return self.pop(index) if index < len(self) and self[index][0] == start else None
