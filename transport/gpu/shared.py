"""GPU memory that peers use in place: loans, and what a store keeps."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..finalizers import when_gone
from ..view import View
from .events import USER_STREAMS, Streams, current_streams
from .pool import POOL, Owner, padded
from .quarantine import QUARANTINE
from .threads import on_gpu_thread


class SharedGpu:
    """One segment. It goes back to the pool when no view has it, and no session that exported it.

    `audience` stands for the peers that may be given it.
    """

    @on_gpu_thread
    def __init__(self, device: int, size: int, audience: object) -> None:
        self.segment = segment = POOL.allocate_exported(size, device, audience)
        when_gone(self, POOL.release, segment, 0, segment.size)
        self.views: list[None] = []  # An entry for each that lives, or is in quarantine.
        self.is_fresh = False  # It has one message's tensors, which nobody else was given.

    def view(self, offset: int, size: int) -> View:
        segment = self.segment
        owner = Owner(self, segment.pointer + offset, size)
        self.views.append(None)
        when_gone(owner, QUARANTINE.add, segment.context, size, self._forget_view)
        return owner.view(segment.device)

    def _forget_view(self) -> None:
        del self.views[-1:]


def take_over(tensors: Iterable[View]) -> dict[int, tuple[SharedGpu, int]]:
    """For a store that would keep these tensors where they arrived, and not copy them.

    Gives the memory and offset of each that it may keep, by address. They must be most of their
    segment, since they keep all of it.
    """
    found: dict[SharedGpu, list[Owner]] = defaultdict(list)
    for tensor in tensors:
        owner = Owner.of_whole(tensor.array) if tensor.array.flags.c_contiguous else None
        if owner and isinstance(shared := owner.allocation, SharedGpu) and shared.is_fresh:
            found[shared].append(owner)
    places: dict[int, tuple[SharedGpu, int]] = {}
    for shared, owners in found.items():
        shared.is_fresh, segment = False, shared.segment
        if 4 * sum(owner.size for owner in owners) >= 3 * segment.size:
            places |= {o.pointer: (shared, o.pointer - segment.pointer) for o in owners if o.size}
    return places


def allocate_shared(sizes: Sequence[int], device: int, audience: object) -> list[View]:
    """Flat bytes for each size, side by side in one SharedGpu."""
    return _allocate_shared(sizes, device, audience, current_streams(device))


@on_gpu_thread
def _allocate_shared(
    sizes: Sequence[int], device: int, audience: object, streams: Streams
) -> list[View]:
    USER_STREAMS.add(device, streams)
    shared, offset, views = SharedGpu(device, sum(map(padded, sizes)), audience), 0, []
    for size in sizes:
        views.append(shared.view(offset, size))
        offset += padded(size)
    shared.is_fresh = True
    return views
