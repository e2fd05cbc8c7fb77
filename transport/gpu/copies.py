"""Copies to, from and between GPUs, in batches that need few CUDA calls."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..device import Device, gpu_device
from ..errors import Error
from ..memory import copying
from ..view import View, address, aligned_empty
from . import cuda, strided
from .devices import DEVICES
from .events import Event, current_streams, hold_back, mark
from .pool import PINNED, POOL, Owner, Segment, padded, shaped
from .threads import LOG, on_gpu_thread

Pair = tuple[View, View]  # A target, and a source with the same shape and dtype.
Piece = tuple[View, int]  # A tensor, and its offset in some buffer.


class Stream:
    """One of our streams, until it is closed. Only on a GPU thread."""

    has_kernels = True  # Until CuPy has failed to run one.

    def __init__(self, device: int) -> None:
        self.device, self.handle = device, cuda.take_stream(device)
        self._followed: set[Event] = set()
        self._scratch: list[View] = []

    def close(self) -> None:
        """Wait for the stream's work."""
        cuda.wait_for_stream(self.device, self.handle)
        cuda.give_stream_back(self.device, self.handle)
        for event in self._followed:
            event.was_seen_done = True

    def _prepare(self, view: View) -> None:
        """What is queued from now on may touch the view."""
        for event in view.checked().ready:
            if not event.was_seen_done and event not in self._followed:
                cuda.follow(self.device, self.handle, event.handle)
                self._followed.add(event)
        if (other := view.device.index) is not None and other != self.device:
            DEVICES.connect(self.device, other)

    def copy(self, target: View, source: View) -> None:
        """One end is on this stream's GPU, and the other anywhere."""
        self._prepare(target)
        self._prepare(source)
        if _is_dense(target) and _is_dense(source):
            self._copy_dense(target, source)
        elif not (self.has_kernels and self._copy_by_kernel(target, source)):
            self._copy_through_host(target, source)

    def gather(self, buffer: View, sources: Iterable[Piece]) -> None:
        """Copy tensors on this GPU, in any layout, to their places in flat bytes."""
        start = address(buffer.array)
        for source, offset in sources:
            array = source.array
            if array.flags.c_contiguous:
                self._prepare(source)
                cuda.copy(self.device, self.handle, start + offset, address(array), array.nbytes)
            else:
                place = np.ndarray(array.shape, array.dtype, buffer.array, offset)
                self.copy(View(place, source.dtype, buffer.device), source)

    def scatter(self, start: int, targets: Iterable[Piece]) -> None:
        """Fill flat tensors from a buffer. Those that are neighbours at both ends take one copy."""
        runs: list[list[int]] = []  # Each is a target's address, a source's address and a size.
        last: Owner | None = None
        for target, offset in targets:
            self._prepare(target)
            owner = Owner.of_whole(target.array)
            if owner and last and _adjoins(last, owner):
                run = runs[-1]
                if owner.pointer - run[0] == start + offset - run[1]:
                    run[2], last = owner.pointer + owner.size - run[0], owner
                    continue
            runs.append([address(target.array), start + offset, target.array.nbytes])
            last = owner
        for run in runs:
            cuda.copy(self.device, self.handle, *run)

    def _copy_dense(self, target: View, source: View) -> None:
        ends = address(target.array), address(source.array)
        cuda.copy(self.device, self.handle, *ends, source.array.nbytes)

    def _copy_by_kernel(self, target: View, source: View) -> bool:
        """A kernel reaches only this GPU, so an end that is elsewhere must be dense."""
        if not all(
            view.device.index == self.device or _is_dense(view) for view in (target, source)
        ):
            return False
        to, start = map(self._stand_in_for, (target, source))
        if start is not source:
            self._copy_dense(start, source)
        try:
            cuda.copy_by_kernel(self.device, self.handle, to.array, start.array)
        except Error as error:
            Stream.has_kernels = False
            LOG.info("GPU tensors that are not contiguous go through the host: %s", error)
            return False
        if to is not target:
            self._copy_dense(target, to)
        return True

    def _stand_in_for(self, view: View) -> View:
        """The view if it is on this GPU, or else room for it here."""
        if view.device.index == self.device:
            return view
        here = gpu_device(self.device)
        self._scratch.append(POOL.allocate_scratch(view.array.nbytes, here, self.device))
        return shaped(self._scratch[-1], view.array.shape, view.dtype)

    def _copy_through_host(self, target: View, source: View) -> None:
        """NumPy changes the layout."""
        values = source.array
        if source.device.index is not None:
            values = strided.download(self.device, self.handle, values)
        else:
            cuda.wait_for_stream(self.device, self.handle)  # For the events that it follows.
        if target.device.index is None:
            np.copyto(target.array, values)
        else:
            strided.upload(self.device, self.handle, target.array, values)


def _is_dense(view: View) -> bool:
    return view.array.flags.c_contiguous and view.array.dtype.isnative


def _adjoins(first: Owner, second: Owner) -> bool:
    """Whether one copy may fill both. Where peers can read padding, it must stay unwritten."""
    step = padded(first.size) if type(first.allocation) is Segment else first.size
    return first.allocation is second.allocation and first.pointer + step == second.pointer


@contextlib.contextmanager
def streams() -> Iterator[Callable[[int], Stream]]:
    """Gives the stream for each GPU. Leaving the block waits for them all, also after an error."""
    by_gpu: dict[int, Stream] = {}

    def stream_on(gpu: int) -> Stream:
        if gpu not in by_gpu:
            by_gpu[gpu] = Stream(gpu)
            stack.callback(by_gpu[gpu].close)
        return by_gpu[gpu]

    with contextlib.ExitStack() as stack:
        yield stream_on


def copy_all(pairs: Iterable[Pair]) -> None:
    """Copy tensors wherever they are, after their `ready` events, and wait for all of them."""
    on_host: list[copying.Copy] = []
    with_gpu: defaultdict[int, list[Pair]] = defaultdict(list)
    for target, source in pairs:
        gpu = target.device.index if source.device.index is None else source.device.index
        if gpu is None:
            on_host.append((target.array, source.array))
        elif source.array.size:
            with_gpu[gpu].append((target, source))
    if on_host:
        copying.copy_all(on_host, sum(source.nbytes for _, source in on_host))
    if with_gpu:
        _copy_on_gpus(with_gpu)


@on_gpu_thread
def _copy_on_gpus(by_gpu: dict[int, list[Pair]]) -> None:
    with streams() as stream_on:
        for gpu, pairs in by_gpu.items():
            for target, source in pairs:
                stream_on(gpu).copy(target, source)


def assign(target: View, source: View) -> None:
    copy_all([(target, source)])


def allocate_like(view: View, device: Device) -> View:
    if device.kind == "cpu":
        return View(aligned_empty(view.array.shape, view.dtype.numpy), view.dtype)
    return POOL.allocate(view.array.shape, view.dtype, device)


def moved(view: View, device: Device) -> View:
    """A copy of `view` on `device`, ready to use."""
    target = allocate_like(view, device)
    assign(target, view)
    return target


def start_download(view: View, gpu: int) -> View:
    """A pinned copy of a tensor on `gpu`, which is complete once it is `ready`.

    The caller's current streams wait for it. So what they write later does not reach the copy, and
    the pools do not reuse the memory at either end too early.
    """
    source = view.but(view.array, view.dtype)
    source.ready += mark(gpu)
    host = allocate_like(view, PINNED)
    if not _is_dense(source):  # It needs scratch memory, which lasts only until a stream closes.
        assign(host, source)
    elif source.array.size:
        _start_copy(host, source, gpu, current_streams(gpu))
    return host


@on_gpu_thread
def _start_copy(target: View, source: View, gpu: int, user_streams: dict[int, object]) -> None:
    stream = Stream(gpu)
    stream.copy(target, source)
    target.ready = (Event(gpu, stream.handle),)
    hold_back(gpu, user_streams, target.ready)
    cuda.give_stream_back(gpu, stream.handle)
