"""The free space of one segment."""

from bisect import bisect


class Ranges:
    """Sorted ranges that never touch. The lowest fit goes first, so warm pages are reused."""

    def __init__(self, size: int) -> None:
        self._starts = [0]
        self._ends = [size]

    def take(self, size: int) -> int:
        """The offset of `size` bytes, or -1."""
        starts, ends = self._starts, self._ends
        for index, start in enumerate(starts):
            spare = ends[index] - start - size
            if spare >= 0:
                if spare:
                    starts[index] += size
                else:
                    del starts[index], ends[index]
                return start
        return -1

    def give(self, start: int, end: int) -> None:
        starts, ends = self._starts, self._ends
        index = bisect(starts, start)
        if index < len(starts) and starts[index] == end:
            end = ends[index]
            del starts[index], ends[index]
        if index and ends[index - 1] == start:
            ends[index - 1] = end
        else:
            starts.insert(index, start)
            ends.insert(index, end)

    def below(self, high: int) -> int:
        """How many bytes are free below an offset."""
        ranges = zip(self._starts, self._ends, strict=True)
        return sum(max(0, min(end, high) - start) for start, end in ranges)

    def cut(self, low: int, high: int) -> list[tuple[int, int]]:
        """Take out, and return, all that is free between two offsets."""
        high = max(low, high)  # Otherwise what lies between would be kept twice.
        taken, kept = [], []
        for start, end in zip(self._starts, self._ends, strict=True):
            taken.append((max(start, low), min(end, high)))
            kept += [(start, min(end, low)), (max(start, high), end)]
        self._starts, self._ends = [], []
        for start, end in kept:
            if start < end:
                self.give(start, end)
        return [(start, end) for start, end in taken if start < end]
