"""Mappings made through libc. Python's own hold a descriptor each, and cannot be moved."""

import ctypes
import errno
import functools
import itertools
import mmap
import os
from ctypes import c_char, c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import Any

from ..finalizers import when_gone
from ..interrupts import raise_if_interrupt

MAP_NORESERVE = 0x4000
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
HUGE = 2 << 20  # The size of a huge page.
_MREMAP_MAYMOVE, _MREMAP_MAYMOVE_FIXED = 1, 3
_MADV_COLLAPSE = 25

_libc = ctypes.CDLL(None, use_errno=True)


@functools.cache
def _function(name: str, *types: Any) -> Any:
    if not hasattr(_libc, name):
        raise OSError(errno.ENOSYS, f"{name}: this system's C library does not have it")
    return ctypes.CFUNCTYPE(*types, use_errno=True)((name, _libc))


def _call(name: str, result: Any, *arguments: Any) -> int:
    return _checked(name, _function(name, result, *map(type, arguments))(*arguments))


def _checked(name: str, value: int) -> int:
    if value == -1:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return value


def memfd_create(name: str, flags: int) -> int:
    return _call("memfd_create", c_int, c_char_p(name.encode()), c_int(flags))


def map_file(fd: int, size: int, flags: int, protection: int = READ_WRITE, offset: int = 0) -> Any:
    """A buffer that is unmapped when the last reference to it goes."""
    hint = _aligned_room(size) if protection and size >= HUGE else 0
    return _own(_mmap(hint, size, protection, flags, fd, offset), size)


def duplicate(buffer: Any) -> Any:
    """A second mapping of the pages of a shared one, or None if there is no room for it."""
    address, size = _span(buffer, 0, len(buffer))
    try:
        twin = _call("mremap", c_long, address, c_size_t(0), size, c_int(_MREMAP_MAYMOVE))
    except OSError:
        return None
    return _own(twin, len(buffer))


def _own(address: int, size: int) -> Any:
    buffer: Any = (ctypes.c_ubyte * size).from_address(address)
    buffer.disown = when_gone(buffer, _call, "munmap", c_int, *_span(buffer, 0, size))
    advise(buffer, 0, size, mmap.MADV_DONTDUMP)  # Dumping a sparse file would fill it.
    return buffer


def _mmap(hint: int, size: int, protection: int, flags: int, fd: int = -1, offset: int = 0) -> int:
    arguments = c_size_t(size), c_int(protection), c_int(flags | MAP_NORESERVE), c_int(fd)
    return _call("mmap", c_long, c_void_p(hint), *arguments, c_long(offset))


def _aligned_room(size: int) -> int:
    """An address from which huge pages can be mapped whole. It was free just now."""
    address = _mmap(0, size + HUGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _call("munmap", c_int, c_void_p(address), c_size_t(size + HUGE))
    return address + -address % HUGE


def collapse(buffer: Any, start: int, end: int) -> None:
    """Turn a range into huge pages, with its contents kept and its holes filled."""
    _call("madvise", c_int, *_span(buffer, start, end), c_int(_MADV_COLLAPSE))


def advise(buffer: Any, start: int, end: int, advice: int) -> None:
    try:
        _call("madvise", c_int, *_span(buffer, start, end), c_int(advice))
    except OSError as error:  # Refused for locked pages, and by some sandboxes. It is only advice.
        raise_if_interrupt(error)


def is_present(buffer: Any) -> bool:
    """Whether all pages of a buffer that starts on one are known to be in memory."""
    return resident(buffer) >= len(buffer)


def resident(buffer: Any) -> int:
    """The bytes of those pages that are known to be in memory."""
    size = len(buffer)
    flags = bytearray(-(-size // mmap.PAGESIZE))
    start, vector = (c_void_p(ctypes.addressof(c_char.from_buffer(b))) for b in (buffer, flags))
    try:
        _call("mincore", c_int, start, c_size_t(size), vector)
    except OSError as error:
        raise_if_interrupt(error)
    return (len(flags) - flags.count(0)) * mmap.PAGESIZE


def replace(buffer: Any, other: Any) -> None:
    """Move the mapping of `other` over that of `buffer` in one step. `other` is then void.

    After an interrupt this may be called again, and it moves the mapping only once.
    """
    other.disown()  # First, since it must never be unmapped once its address is another's.
    results = vars(other).setdefault("moves", [])
    if not results:
        source, (target, size) = _span(other, 0, len(other)), _span(buffer, 0, len(buffer))
        _call("mprotect", c_int, *source, c_int(READ_WRITE))
        arguments = (*source, size, c_int(_MREMAP_MAYMOVE_FIXED), target)
        mremap = _function("mremap", c_long, *map(type, arguments))
        # No bytecode runs between the call and the record of it.
        results.extend(itertools.starmap(mremap, [arguments]))
        _checked("mremap", results[0])


def _span(buffer: Any, start: int, end: int) -> tuple[c_void_p, c_size_t]:
    return c_void_p(ctypes.addressof(buffer) + start), c_size_t(end - start)
