"""Tensors from files. The first bytes tell the format, and nothing is ever unpickled."""

import contextlib
import json
import sys
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..transport.dtypes import Array
from ..transport.errors import InvalidArgumentError
from ..transport.view import count_elements
from . import checkpoints, safetensors_format
from .exits import Failure
from .terminal import complain, counted

SUFFIXES = (".npy", ".npz", ".safetensors", ".index.json")
PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".bin")
_PICKLED = "can run code when it is loaded: save the tensors as .safetensors, .npz or .npy"
_FOREIGN = {
    b"\x80": f"it is a pickle, which {_PICKLED}",
    b"version https://git-lfs": "it is a Git LFS pointer: run `git lfs pull` to fetch the file",
    b"\x1f\x8b": "it is compressed with gzip: unpack it first",
    b"<": "it is a web page, perhaps from a download that failed",
}
_DAMAGE = EOFError, zipfile.BadZipFile, zlib.error, InvalidArgumentError
_MAX_DEFLATION = 1032  # The best that the algorithm can do.


@dataclass
class Source:
    tensors: Iterable[tuple[str, Array]]  # Mapped, or else read one at a time. Iterate once.
    nbytes: int
    named: bool = True  # A .npy file names nothing: its one tensor has the name of the file.
    shards: Sequence[Path] = ()  # The files that an index led to.

    @classmethod
    def of(cls, tensors: dict[str, Array], named: bool = True) -> "Source":
        return cls(tensors.items(), sum(array.nbytes for array in tensors.values()), named)


def read(path: Path) -> Source:
    """A file, a sharded checkpoint's index, or the folder of a checkpoint."""
    with _blaming(path):
        if not path.is_dir():
            return _read_file(path)
        source = _read_file(file := checkpoints.weights_in(path))
        if others := checkpoints.left_out(path, {file, *source.shards}):
            complain(f"note: {file.name} is read, and not {', '.join(others)}")
        return source


def _read_file(path: Path) -> Source:
    with _blaming(path):
        with path.open("rb") as file:
            if not file.seekable():
                raise ValueError("it is a pipe: save it to a file first")
            start = file.read(32)
        if start.startswith(npy.MAGIC_PREFIX):
            return _read_npy(path)
        if start.startswith(b"PK") and start[2:4] in (b"\3\4", b"\5\6"):
            return _read_npz(path)
        if start[4:9] == b"\0\0\0\0{":
            if checkpoints.is_shard(path):
                complain(f"note: {path.name} is one shard: name its folder to read them all")
            return Source.of(_read_safetensors(path))
        if start and path.suffix.lower() == ".json":
            return _read_shards(path)
        causes = [cause for magic, cause in _FOREIGN.items() if start.startswith(magic)]
        if len(start) < 9 and not causes:
            raise ValueError("it is truncated" if start else "it is empty")
        raise ValueError(causes[0] if causes else "it is not a .npy, .npz or .safetensors file")


@contextlib.contextmanager
def _blaming(subject: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise Failure(f"cannot read {subject}: it is truncated or damaged ({error})") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise Failure(f"cannot read {subject}: {getattr(error, 'strerror', '') or error}") from None


def _check_npy(file: IO[bytes], size: int) -> int:
    """The bytes of the array that follows, if it is whole and holds no pickle."""
    try:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    except Exception as error:  # NumPy lets out whatever parsing a Python literal can raise.
        raise EOFError(error) from None
    if dtype.hasobject:
        raise ValueError(f"it holds pickled objects, which {_PICKLED}")
    if dtype.names:
        raise ValueError("it holds records with fields: save each field as an array")
    if dtype.kind == "V":
        raise ValueError(
            f"its dtype is {dtype.itemsize} raw bytes, which is how NumPy saves bfloat16 and "
            "float8: save those as .safetensors"
        )
    if not dtype.itemsize or bool in map(type, shape):
        raise EOFError("its header describes no array")
    needed, there = count_elements(shape) * dtype.itemsize, size - file.tell()
    if there < needed:
        raise ValueError(f"it is truncated: it has {there:,} of its {needed:,} bytes of data")
    if there > needed:
        raise ValueError(f"{there - needed:,} bytes follow its array: save several arrays as .npz")
    return needed


def _checked(array: Array) -> Array:
    """NumPy takes any four bytes for a character, and fails only when one is read."""
    if array.dtype.kind == "U":
        codes = array.ravel("K").view(np.dtype(np.uint32).newbyteorder(array.dtype.byteorder))
        if codes.max(initial=0) > sys.maxunicode:
            raise EOFError("its text is not Unicode")
    return array


def _read_npy(path: Path) -> Source:
    with path.open("rb") as file:
        _check_npy(file, path.stat().st_size)
    return Source.of({path.stem: _checked(np.asarray(np.load(path, mmap_mode="r")))}, named=False)


def is_added_by_macos(member: str) -> bool:
    """Zipping files on a Mac adds one of these for each, with the file's attributes."""
    return member.startswith("__MACOSX/") and member.rpartition("/")[2].startswith("._")


def _read_npz(path: Path) -> Source:
    members: dict[str, zipfile.ZipInfo] = {}
    nbytes = 0
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("data.pkl") for name in archive.namelist()):
            raise ValueError(f"it is a pickle from torch.save, which {_PICKLED}")
        for member in archive.infolist():
            if member.filename.endswith("/") or is_added_by_macos(member.filename):
                continue
            # zipfile unpacks the other kinds without a bound on memory.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is not compressed as NumPy does it: zip it again with deflate")
            name = member.filename.removesuffix(".npy")
            with _blaming(f"{name!r} in {path}"), archive.open(member) as file:
                if members.setdefault(name, member) is not member:
                    raise ValueError("it is there twice")
                nbytes += _check_npy(file, member.file_size)
    if nbytes > _MAX_DEFLATION * path.stat().st_size:
        raise EOFError(f"it is too short to hold {nbytes:,} bytes")

    def tensors() -> Iterator[tuple[str, Array]]:
        with _blaming(path), zipfile.ZipFile(path) as archive:
            for name, member in members.items():
                with archive.open(member) as file:
                    yield name, _checked(npy.read_array(file, allow_pickle=False))

    return Source(tensors(), nbytes)


def _read_safetensors(path: Path) -> dict[str, Array]:
    tensors, metadata = safetensors_format.load(path)
    if extra := metadata.keys() - {"format"}:
        complain(f"note: the metadata of {path.name} is left out ({', '.join(sorted(extra))})")
    return tensors


def _read_shards(index: Path) -> Source:
    """Like transformers, this takes every tensor of every shard, and of two the later one."""
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        files = {name: checkpoints.inside(index.parent, name) for name in weight_map.values()}
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    except (KeyError, TypeError, AttributeError):
        raise ValueError('it has no "weight_map" from tensors to files') from None
    # Each is read once, however its name is spelled.
    shards = list(dict.fromkeys(files[name] for name in sorted(files)))
    tensors: dict[str, Array] = {}
    found_in: dict[str, Path] = {}
    for shard in shards:
        if shard.name.lower().endswith(PICKLE_SUFFIXES):
            raise ValueError(f"its shard '{shard.name}' is a pickle, which {_PICKLED}")
        with _blaming(shard):
            shard.stat()  # For a plain message if it is missing.
            part = _read_safetensors(shard)
        tensors |= part
        found_in |= dict.fromkeys(part, shard)
    for name, file in weight_map.items():
        if name not in tensors:
            raise ValueError(f"it lists {name!r} in {file}, which has no such tensor")
    if strays := [name for name in tensors if files.get(weight_map.get(name)) != found_in[name]]:
        complain(
            f"note: {index.name} does not list {counted(len(strays), 'tensor')} in the shard that "
            f"is read, such as {strays[0]!r} in {found_in[strays[0]].name}"
        )
    in_order = {name: tensors[name] for name in (*weight_map, *strays)}
    return replace(Source.of(in_order), shards=shards)
