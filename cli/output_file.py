"""Where a command writes. A file appears whole or not at all, and no other file changes."""

import contextlib
import io
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from .exits import Exit, Failure

_STDOUT = 1


class OutputFile:
    """Making one checks that it can be written, so that no work is done in vain.

    The path's suffix picks the format. A pipe or device without a suffix gets the first one.
    """

    def __init__(self, path: Path, suffixes: Sequence[str]) -> None:
        self.path = path
        self.is_stdout = _leads_to_stdout(path)
        self._is_stream = self.is_stdout or path.is_fifo() or path.is_char_device()
        self.suffix = path.suffix.lower() or (suffixes[0] if self._is_stream else "")
        if self.suffix not in suffixes:
            raise self.refusal(f"its name must end in one of {', '.join(suffixes)}")
        if self._is_stream:
            return
        if not path.parent.is_dir():
            raise self.refusal(f"there is no folder {path.parent}")
        if path.exists() and not path.is_file():
            raise self.refusal("it is a folder, a disk or a socket")
        # A link is replaced, so the file that it points to may be read-only.
        protected = path.exists() and not path.is_symlink() and not os.access(path, os.W_OK)
        if protected or not os.access(path.parent, os.W_OK):
            raise self.refusal("it or its folder is read-only")

    def refusal(self, cause: object, code: Exit = Exit.BAD_INPUT) -> Failure:
        return Failure(f"cannot write {self.path}: {cause}", code)

    @contextlib.contextmanager
    def draft(self) -> Iterator[IO[bytes]]:
        """What to write to. A file takes its name only if the block ends well."""
        try:
            with self._open_stream() if self._is_stream else _replacing(self.path) as file:
                yield file
        except OSError as error:
            raise self.refusal(error.strerror or error, Exit.FAILED) from None

    def _open_stream(self) -> IO[bytes]:
        # Opening /dev/stdout anew would write over what a redirected output already holds.
        descriptor = os.dup(_STDOUT) if self.is_stdout else os.open(self.path, os.O_WRONLY)
        return _Stream(io.FileIO(descriptor, "w"))


class _Stream(io.BufferedWriter):
    """It admits to no position, so that a writer such as zipfile never tries to go back."""

    def tell(self) -> int:
        raise io.UnsupportedOperation("a stream has no position")


def _leads_to_stdout(path: Path) -> bool:
    try:
        return path.is_symlink() and os.path.samestat(path.stat(), os.fstat(_STDOUT))
    except OSError:
        return False


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write a new file, and rename it over `path`.

    If `path` is a symbolic or hard link, only that name changes. The old file may have others:
    the snapshots in a Hugging Face cache are links to files that they share.
    """
    draft = path.with_name(f".tensorwire-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():  # What was private stays private.
                draft.chmod(path.stat().st_mode & 0o777 | stat.S_IWUSR)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
