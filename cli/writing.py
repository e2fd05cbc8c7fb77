"""A value as a .npy, .npz or .safetensors file."""

import zipfile
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from ..transport.dtypes import BY_NAME, Array
from ..transport.limits import MiB
from . import safetensors_format
from .output_file import OutputFile
from .preview import leaves
from .reading import is_added_by_macos
from .terminal import Advance, complain, counted, progress, say, size

_CHUNK = 16 * MiB
_MAX_PADDING = 100


class TensorFile(OutputFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, (".safetensors", ".npz", ".npy"))

    def save(self, value: Any) -> None:
        tensors: dict[str, Array] = {}
        for name, leaf in leaves(value):
            if name in tensors:
                raise self.refusal(f"two parts of the value are both named {name!r}")
            tensors[name] = self._array(name, leaf)
            self._check_dtype(name, tensors[name])
        self._check_names(tensors)
        if self.suffix == ".npy" and len(tensors) != 1:
            raise self.refusal(
                f"it can hold one tensor, and there are {len(tensors)}: use .npz or --select"
            )
        total = sum(array.nbytes for array in tensors.values())
        with self.draft() as file, progress("writing", total) as advance:
            if self.suffix == ".safetensors":
                header, arrays = safetensors_format.lay_out(tensors)
                if len(header) > safetensors_format.MAX_HEADER:
                    raise self.refusal("the names are too many or too long: use .npz or --select")
                file.write(header)
                for array in arrays:
                    _write_bytes(file, array, advance)
            elif self.suffix == ".npz":
                with zipfile.ZipFile(file, "w") as archive:
                    for name, array in tensors.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            _write_npy(member, array, advance)
            else:
                _write_npy(file, next(iter(tensors.values())), advance)
        report = complain if self.is_stdout else say
        report(f"wrote {self.path}: {counted(len(tensors), 'tensor')}, {size(total)}")

    def _array(self, name: str, leaf: Any) -> Array:
        """Numbers and text become arrays, if those read back the same."""
        if isinstance(leaf, np.ndarray) and leaf.dtype != object:
            return leaf
        plain = np.array(leaf, object)
        items = plain.ravel().tolist()
        lengths = [len(item) + 1 for item in items if isinstance(item, str | bytes)]
        if len(lengths) * max(lengths, default=0) > max(_MAX_PADDING * sum(lengths), _CHUNK):
            raise self.refusal(
                f"padding each string of {name!r} to the longest would make it over "
                f"{_MAX_PADDING} times as large: leave it out with --select"
            )
        array = np.array(items)
        floats = all(type(item) is float for item in items)  # NaN is unequal to itself.
        if array.dtype == object or not (floats or repr(array.tolist()) == repr(items)):
            raise self.refusal(f"no array holds {name!r} exactly: leave it out with --select")
        return array.reshape(plain.shape)

    def _check_dtype(self, name: str, array: Array) -> None:
        dtype = "text or bytes" if array.dtype.kind in "SU" else array.dtype.name
        in_numpy = dtype not in BY_NAME or not BY_NAME[dtype].extended
        in_safetensors = safetensors_format.holds(array)
        if not (in_safetensors if self.suffix == ".safetensors" else in_numpy):
            other = ": use .npz" if in_numpy else ": use .safetensors" if in_safetensors else ""
            raise self.refusal(f"{name!r} is {dtype}, which {self.suffix} cannot hold{other}")

    def _check_names(self, tensors: Mapping[str, Array]) -> None:
        """Each tensor must read back under its own name."""
        if self.suffix == ".safetensors" and (name := safetensors_format.METADATA) in tensors:
            raise self.refusal(f"the format keeps the name {name!r} for itself: use .npz")
        for name in tensors if self.suffix == ".npz" else ():
            if _escapes(name) or is_added_by_macos(name):
                raise self.refusal(
                    f"the name {name!r} is unsafe in a zip archive: use .safetensors"
                )
            if (member := f"{name}.npy") in tensors:
                raise self.refusal(
                    f"NumPy would read the tensor {name!r} for {member!r} too: use .safetensors"
                )


def _escapes(name: str) -> bool:
    """Whether unzipping could leave its folder on any system, or zipfile would change the name."""
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts or not name.isprintable() or len(name) > 4096


def _write_npy(file: IO[bytes], array: Array, advance: Advance) -> None:
    header = npy.header_data_from_array_1_0(array) | {"fortran_order": False}
    npy.write_array_header_1_0(file, header)
    _write_bytes(file, array, advance)


def _write_bytes(file: IO[bytes], array: Array, advance: Advance) -> None:
    data = np.ravel(array).view(np.uint8).data
    for start in range(0, len(data), _CHUNK):
        advance(file.write(data[start : start + _CHUNK]))
