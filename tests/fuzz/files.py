"""The command's files, read and written, and what people type."""

import ast
import contextlib
import io
import json
import os
import tempfile
import warnings
import zipfile
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy
import tensorwire as tw
import typer
from tensorwire.cli import preview
from tensorwire.cli.exits import Failure
from tensorwire.cli.inputs import parse_inputs
from tensorwire.cli.options import seconds
from tensorwire.cli.reading import read
from tensorwire.cli.writing import TensorFile
from tensorwire.transport.address import Address
from tensorwire.transport.device import Device
from tensorwire.transport.limits import format_size, parse_size

from . import wire
from .mutation import spell
from .oracle import check_value

_FOLDER = Path(tempfile.mkdtemp())  # Both forms give a target a TMPDIR of its own.
_SUFFIXES = ".npy", ".npz", ".safetensors"


class _File:
    name = "file"

    def run(self):
        # A new file each time: an array that is still mapped must not lose its pages.
        (path := _FOLDER / self.name).unlink(missing_ok=True)
        path.write_bytes(self.content())
        check_value(wire.carried(dict(read(path).tensors)))


@dataclass
class Raw(_File):
    data: bytes

    def content(self):
        return self.data


@dataclass
class Npy(_File):
    header: dict
    data: bytes
    version: int = 1

    @classmethod
    def of(cls, array):
        header, _, data = _saved(np.save, array)[10:].partition(b"\n")
        return cls(ast.literal_eval(header.decode()), data)

    def content(self):
        header = spell(self.header).encode(errors="replace")[:60_000]
        length = len(header).to_bytes(2 if self.version == 1 else 4, "little")
        return b"\x93NUMPY" + bytes([self.version % 256, 0]) + length + header + self.data


@dataclass
class Npz(_File):
    names: list[str]
    members: list[Npy]
    compressed: bool

    def content(self):
        kind = zipfile.ZIP_DEFLATED if self.compressed else zipfile.ZIP_STORED
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for name, member in zip(self.names, self.members, strict=False):
                with contextlib.suppress(UnicodeError):
                    archive.writestr(zipfile.ZipInfo(name[:1000]), member.content(), kind)
        return file.getvalue()


@dataclass
class Safetensors(_File):
    header: dict
    data: bytes

    @classmethod
    def of(cls, tensors):
        data = safetensors.numpy.save(tensors, {"format": "pt", "rank": "8"})
        end = 8 + int.from_bytes(data[:8], "little")
        return cls(json.loads(data[8:end]), data[end:])

    def content(self):
        header = _json(self.header)
        return len(header).to_bytes(8, "little") + header + self.data


@dataclass
class Index(_File):
    name = "model.safetensors.index.json"
    index: dict

    def content(self):
        return _json(self.index)


@dataclass
class RawIndex(Raw):
    name = Index.name


@dataclass
class Config:
    """It picks the file of a folder."""

    config: dict

    def run(self):
        (_FOLDER / "config.json").write_bytes(_json(self.config))
        check_value(wire.carried(dict(read(_FOLDER).tensors)))


@dataclass
class Result:
    """What a server returned, shown and saved."""

    value: dict
    suffix: int

    def run(self):
        value = wire.carried(self.value)
        preview.show(value)
        (path := _FOLDER / f"out{_SUFFIXES[self.suffix % 3]}").unlink(missing_ok=True)
        TensorFile(path).save(value)
        try:
            tensors = dict(read(path).tensors)
        except Failure as error:
            raise AssertionError("it cannot read what it wrote") from error
        leaves = dict(preview.leaves(value))
        assert path.suffix == ".npy" or list(tensors) == list(leaves)
        if path.suffix == ".npz":
            with np.load(path) as theirs:
                assert all(theirs[name].tobytes() == tensors[name].tobytes() for name in tensors)
        for leaf, array in zip(leaves.values(), tensors.values(), strict=True):
            if isinstance(leaf, np.ndarray) and leaf.dtype != object:
                assert (array.dtype, array.shape) == (leaf.dtype, leaf.shape)
                assert array.tobytes() == leaf.tobytes()


@dataclass
class Typed:
    text: str

    def run(self):
        with contextlib.suppress(tw.Error):
            assert Address.parse(str(address := Address.parse(self.text))) == address
        with contextlib.suppress(tw.Error):
            format_size(parse_size(self.text))
        with contextlib.suppress(tw.Error):
            assert Device(str(device := Device(self.text))) == device
        with contextlib.suppress(typer.BadParameter):
            assert seconds(self.text) > 0
        if not set("/~\0") & set(self.text):  # No file outside our folder. No argument has a NUL.
            with contextlib.chdir(_FOLDER):
                wire.carried(parse_inputs([self.text]))


def _json(value):
    return spell(value, lambda value: json.dumps(value, default=str)).encode()


def _saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def seeds():
    x = wire.SMALL
    arrays = x, x.T, x.astype(">i2"), np.array(True), np.zeros((0, 2)), wire.WORDS.astype(str)
    others = np.array([b"ab"]), np.zeros(1, "M8[s]"), np.zeros(1, "i4,f4"), np.array([None])
    tensors = {"a": x, "b": x.astype(ml_dtypes.bfloat16), "none": np.zeros((0, 2), bool)}
    for name, shard in (("one", {"a": x}), ("two", {"b": x})):
        safetensors.numpy.save_file(shard, _FOLDER / f"{name}.safetensors")
    index = Index({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})
    files = [Npy.of(array) for array in (*arrays, *others)] + [Safetensors.of(tensors)]
    files += [Npz(["a.npy", "b.npy"], [files[0], files[5]], kind) for kind in (False, True)]
    steps = [*files, *(Raw(file.content()) for file in files[-5:]), index]
    steps += [RawIndex(index.content()), Config({"transformers_weights": "one.safetensors"})]
    for value in ({"x": x}, {"w": wire.WORDS, "a": {"ids": [1, 2], 3: [x, 0.5, "é", b"b"]}}):
        steps += [Result(value, suffix) for suffix in range(3)]
    typed = "host:7878", "[::1%lo]:1", "grpc://a/", "1.5 GiB", "20ms", "cuda:1", "one.safetensors"
    steps += map(Typed, (*typed, 'x={"a": [1, 2.5e3, null]}', "x=True", "x=two.safetensors"))
    return [[step] for step in steps]


def _npy(descr, shape, data=b""):
    return Npy({"descr": descr, "fortran_order": False, "shape": shape}, data)


ONCE_FAILED = [
    [Typed("9" * 400)],
    [Npy({0: 1, "shape": ()}, b"")],
    [_npy(">U1", (1,), b"\xe9\0\0\0")],
    [Npz([""], [_npy("|u1", (0,))], False)],
    [Result({"x": np.empty((1 << 40, 0), object)}, 0)],
    [Result({"x": 10**5000}, 1)],
    [Result({"x": 1, "x.npy": 2}, 1)],
    [Result({"__MACOSX/x": 1}, 1)],
]


def run(case):
    with (
        open(os.devnull, "w") as sink,
        contextlib.redirect_stdout(sink),
        contextlib.redirect_stderr(sink),
        warnings.catch_warnings(action="ignore"),  # NumPy's, about old spellings in a header.
    ):
        for step in case:
            with contextlib.suppress(Failure, tw.Error):
                step.run()
