"""Reading a file that may be sparse, without paying for its holes.

Reading a hole of a memfd through a mapping makes a page. That counts against the reader's
container, and lasts for as long as the file's owner likes.
"""

import mmap
import os

from ..dtypes import Array
from ..finalizers import when_gone
from . import libc
from .block import PAGE, whole_pages
from .private import PRIVATE


def check_filled(fd: int, size: int, exactly: bool) -> None:
    """Raise if the first `size` bytes have holes. Only the slower, exact test says for certain."""
    if 512 * os.fstat(fd).st_blocks < size or (exactly and os.lseek(fd, 0, os.SEEK_HOLE) < size):
        raise OSError("it has holes")


class CarefulReader:
    """`pread` fills no hole, but takes several times as long. So it reads only where one may be."""

    def __init__(self, fd: int, size: int) -> None:
        # mincore calls every page present, even this one, if we may not write to the file.
        self._past_the_end = libc.map_file(fd, PAGE, mmap.MAP_SHARED, 0, whole_pages(size))
        self._fd = os.dup(fd)
        when_gone(self, os.close, self._fd)

    def read(self, mapped: Array, offset: int) -> Array:
        """`mapped`, which is the file from `offset` on, or else a copy of it."""
        if libc.is_present(mapped) and not libc.is_present(self._past_the_end):
            return mapped
        copy = PRIVATE.allocate(len(mapped))
        done = 0
        while done < len(copy):  # The file cannot shrink.
            done += os.preadv(self._fd, [copy.data[done:]], offset + done)
        return copy
