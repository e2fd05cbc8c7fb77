"""Files as people really have them are read exactly, or refused with the cause."""

import contextlib
import gzip
import io
import itertools
import json
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from tensorwire.cli.exits import Failure
from tensorwire.cli.inputs import parse_inputs
from tensorwire.cli.reading import read
from tensorwire.cli.writing import TensorFile
from tensorwire.transport.dtypes import TABLE

from ..optional import require, torch

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
MIXED = {"é b/c": X, "flag": np.array([True]), "none": np.zeros((0, 2)), "one": np.array(7)}


def tensors(path):
    return dict(read(path).tensors)


def assert_equal(got, expected):
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


def save_shards(folder, **weight_map):
    names = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    for name, shard in zip(names, ({"a": X}, {"b": X + 1}), strict=True):
        safetensors.numpy.save_file(shard, folder / name)
    index = folder / "model.safetensors.index.json"
    weight_map = {"b": names[1], "a": names[0]} | weight_map
    index.write_text(json.dumps({"weight_map": weight_map}), "utf-8-sig")
    return index


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.savez(file, **MIXED),
        lambda file: np.savez_compressed(file, **MIXED),
        lambda file: file.write(safetensors.numpy.save(MIXED)),
    ],
)
def test_the_content_tells_the_format(tmp_path, save):
    with open(path := tmp_path / "mes données.NPY", "wb") as file:
        save(file)
    assert_equal(tensors(path), MIXED)
    assert read(path).nbytes == sum(array.nbytes for array in MIXED.values())


@pytest.mark.parametrize("array", [*MIXED.values(), np.array(["é", "bc"]), X.T, X.astype(">i2")])
def test_npy_is_read_and_written(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    assert_equal(tensors(tmp_path / "x.npy"), {"x": array})
    TensorFile(tmp_path / "y.npy").save(array)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), array, strict=True)


def test_shards_are_read_through_their_index_or_folder(tmp_path, capsys):
    for path in (save_shards(tmp_path), tmp_path):
        assert_equal(tensors(path), {"a": X, "b": X + 1})
    assert not capsys.readouterr().err
    read(tmp_path / "model-00001-of-00002.safetensors")
    assert "is one shard" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"c": "gone.safetensors"}, "gone.safetensors: No such file"),
        ({"c": "../other.safetensors"}, "outside its folder"),
        ({"c": "pytorch_model.bin"}, "is a pickle"),
        ({"c": "model-00001-of-00002.safetensors"}, "lists 'c' in .* no such tensor"),
        ({"c": 5}, "weight_map"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(tmp_path, weight_map, cause):
    with pytest.raises(Failure, match=cause):
        read(save_shards(tmp_path, **weight_map))


@pytest.mark.parametrize(
    ("text", "cause"), [('{"weight_map": {},\n}', "not valid JSON .*line"), ("", "it is empty")]
)
def test_an_index_that_was_edited_badly_is_refused(tmp_path, text, cause):
    (index := tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(Failure, match=cause):
        read(index)


def test_metadata_is_not_dropped_in_silence(tmp_path, capsys):
    safetensors.numpy.save_file({"x": X}, tmp_path / "x", {"format": "pt", "rank": "8"})
    read(tmp_path / "x")
    assert "is left out (rank)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("save", "cause"),
    [
        (lambda file: pickle.dump(X, file), "is a pickle"),
        (lambda file: torch.save({"x": torch.ones(2)}, file), "pickle from torch.save"),
        (lambda file: np.save(file, {"x": X}), "pickled objects"),
        (lambda file: np.savez(file, x=X, y=np.array(None)), "'y' in .* pickled objects"),
        (lambda file: np.save(file, X.astype(ml_dtypes.bfloat16)), "bfloat16"),
        (lambda file: np.save(file, np.zeros(2, "i4,f4")), "records"),
        (lambda file: [np.save(file, X), np.save(file, X)], "several arrays"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda file: file.write(gzip.compress(b"x")), "gzip"),
        (lambda file: file.write(b"1,2,3\n4,5,6\n"), "not a .npy"),
        (lambda file: None, "empty"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, save, cause):
    with open(path := tmp_path / "x.npy", "wb") as file:
        save(file)
    with pytest.raises(Failure, match=f"cannot read .*{cause}"):
        read(path)


def npy_file(descr, shape, data=b""):
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + data


def npz_file(member, compression=zipfile.ZIP_STORED, claims=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr("x.npy", member)
        archive.getinfo("x.npy").file_size += claims or 0
    return file.getvalue()


def safetensors_file(entry):
    header = json.dumps({"x": entry}).encode()
    return len(header).to_bytes(8, "little") + header + b"\1"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy_file("|u1", (-1, -1), b"\1"), "negative dimension"),
        (npy_file("|u1", (0, 1 << 70)), "overflows"),
        (npy_file("|u1", (True,), b"\1"), "no array"),
        (npy_file("|S0", (10**12,)), "no array"),
        (npy_file("|u1", (0,)).replace(b"'descr'", b"1234567"), "damaged"),
        (npy_file("<U1", (1,), b"\xff" * 4), "not Unicode"),
        (npz_file(npy_file(">U1", (1,), b"\xe9\0\0\0")), "not Unicode"),
        (npz_file(npy_file("|u1", (1 << 40,)), claims=1 << 40), "too short to hold"),
        (npz_file(npy_file("|u1", (0,)), zipfile.ZIP_BZIP2), "with deflate"),
        (safetensors_file(["U8", [1], [0, 1]]), "damaged"),
        (safetensors_file({"dtype": {"U8": None}, "shape": [], "data_offsets": [0, 1]}), "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_header_that_lies_is_refused(tmp_path, content, cause):
    (path := tmp_path / "x").write_bytes(content)
    with pytest.raises(Failure, match=f"cannot read .*{cause}"):
        tensors(path)


def test_the_best_compression_is_no_lie(tmp_path):
    np.savez_compressed(path := tmp_path / "x.npz", x=np.zeros(1 << 25, np.uint8))
    assert tensors(path)["x"].shape == (1 << 25,)


def test_a_shard_is_read_once_however_it_is_spelled(tmp_path, capsys):
    safetensors.numpy.save_file({"a": X, "b": X}, tmp_path / "s", {"rank": "8"})
    (index := tmp_path / "i.json").write_text('{"weight_map": {"a": "s", "b": "./s"}}')
    assert_equal(tensors(index), {"a": X, "b": X})
    assert capsys.readouterr().err.count("is left out") == 1


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_a_file_cut_anywhere_is_called_truncated(tmp_path_factory, name):
    TensorFile(path := tmp_path_factory.mktemp("cut") / name).save({"x": X})
    whole = path.read_bytes()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(Failure, match="it is truncated"):
            tensors(path)


def test_a_changed_byte_in_an_npz_is_noticed(tmp_path):
    np.savez(path := tmp_path / "x.npz", x=np.zeros(100_000, np.uint8))
    data = bytearray(path.read_bytes())
    data[90_000] = 1
    path.write_bytes(data)
    with pytest.raises(Failure, match="damaged"):
        tensors(path)


def test_safetensors_agree_with_pytorchs_in_every_dtype(tmp_path):
    theirs = {
        dtype.name: torch.arange(48, dtype=torch.uint8)
        .remainder(2)
        .view(getattr(torch, dtype.name))
        for dtype in TABLE
        if hasattr(torch, dtype.name) and dtype.name != "complex128"
    }
    reference = require("safetensors.torch")
    reference.save_file(theirs, tmp_path / "theirs.safetensors")
    ours = tensors(tmp_path / "theirs.safetensors")
    assert {name: array.dtype.name for name, array in ours.items()} == {n: n for n in theirs}
    TensorFile(tmp_path / "ours.safetensors").save({"odd": np.ones(3, np.uint8)} | ours)
    back = reference.load_file(tmp_path / "ours.safetensors")
    for name, tensor in theirs.items():
        assert back[name].dtype == tensor.dtype
        assert torch.equal(back[name].view(torch.uint8), tensor.view(torch.uint8))
    again = tensors(tmp_path / "ours.safetensors")
    assert list(again) == ["odd", *ours]
    assert all(array.flags.aligned for array in again.values())


def test_nested_and_plain_values_are_saved_under_dotted_names(tmp_path):
    words = np.array(["é", "bc"], object)
    value = {"file": X, "a": {"ids": [1, 2], 3: [X, 0.5]}, "words": words, "nan": float("nan")}
    TensorFile(tmp_path / "x.NPZ").save(value)
    expected = {"file": X, "a.ids": [1, 2], "a.3.0": X, "a.3.1": 0.5, "nan": np.nan}
    with np.load(tmp_path / "x.NPZ") as saved:
        assert_equal(dict(saved), expected | {"words": np.array(["é", "bc"])})


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("x.npz", {"w": X.astype(ml_dtypes.bfloat16)}, "'w' is bfloat16.*use .safetensors"),
        ("x.npy", X.astype(ml_dtypes.float8_e5m2), "float8_e5m2"),
        ("x.safetensors", {"w": X.astype(np.complex128)}, "complex128.*use .npz"),
        ("x.safetensors", {"w": "words"}, "text"),
        ("x.safetensors", {"__metadata__": X}, "keeps the name"),
        ("x.npy", {"a": X, "b": X}, "one tensor, and there are 2"),
        ("x.npz", {"a": None}, "exactly"),
        ("x.npz", {"a": b"ends in\0"}, "exactly"),
        ("x.npz", {"a": [-1, 2**63]}, "exactly"),
        ("x.npz", {"a": 10**5000}, "exactly"),
        ("x.npz", {"a": ["x" * 10**6] + [""] * 10**5}, "padding each string"),
        ("x.npz", {"x": X, "x.npy": X}, "NumPy would read the tensor 'x' for 'x.npy' too"),
        ("x.npz", {1: X, "1": X}, "both named"),
        ("x.npz", {"a.b": X, "a": {"b": X}}, "both named"),
        *(("x.npz", {name: X}, "unsafe") for name in ("../up", "/etc/x", "a\\..\\..\\b", "a\0b")),
    ],
)
def test_what_a_format_cannot_hold_leaves_the_old_file(tmp_path, name, value, cause):
    (path := tmp_path / name).write_text("old")
    with pytest.raises(Failure, match=cause):
        TensorFile(path).save(value)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("shape", [(1 << 40, 0), (1,) * 64])
def test_text_of_an_extreme_shape_is_saved(tmp_path, shape):
    TensorFile(tmp_path / "x.npy").save(np.full(shape, "é", object))
    assert np.load(tmp_path / "x.npy").shape == shape


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    def interrupted():
        with TensorFile(path).draft() as file:
            file.write(b"half")
            raise KeyboardInterrupt

    (path := tmp_path / "x.npz").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


NAME_PIECES = "x", ".npy", ".", "/", "\\", "\0", "é", '""', "__MACOSX/", "._", "__metadata__"


@pytest.mark.parametrize(
    ("suffix", "load"),
    [(".npz", lambda data: np.load(io.BytesIO(data))), (".safetensors", safetensors.numpy.load)],
)
def test_names_read_back_as_they_were_or_are_refused(tmp_path, suffix, load):
    names = {a + b for a, b in itertools.product(("", *NAME_PIECES), repeat=2)}
    path, written = tmp_path / f"x{suffix}", 0
    for name, ending in itertools.product(sorted(names), (".npy", "/")):
        value = {name: X, name + ending: X + 1}
        with contextlib.suppress(Failure):
            TensorFile(path).save(value)
            written += 1
            assert_equal(dict(load(path.read_bytes())), value)
            assert_equal(tensors(path), value)
    assert written > len(names) // 2


def test_only_what_a_mac_adds_to_a_zip_archive_is_skipped(tmp_path):
    np.savez(path := tmp_path / "x.npz", **{"__MACOSX/x": X})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("__MACOSX/._x.npy", "attributes")
    assert_equal(tensors(path), {"__MACOSX/x": X})


def test_names_that_overflow_a_safetensors_header_are_refused(tmp_path):
    with pytest.raises(Failure, match="too many or too long"):
        TensorFile(tmp_path / "x.safetensors").save({"é" * 17_000_000: X})
    assert not list(tmp_path.iterdir())


def test_inputs_are_files_json_or_text(tmp_path):
    np.savez(batch := tmp_path / "lr=1.npz", x=X)
    typed = ["k=5", "t=0.5", "on=True", "ids=[1, 2]", "zip=007", 'n="5"', "p=a=b c", "e="]
    inputs = parse_inputs([*typed, str(batch), f"nested={batch}"])
    assert_equal({"x": inputs.pop("x")}, inputs.pop("nested"))
    values = 5, 0.5, True, [1, 2], "007", "5", "a=b c", ""
    assert repr(tuple(inputs.values())) == repr(values)
    for arguments, cause in (
        (["k=1", "k=2"], "twice"),
        (["5"], "needs the name"),
        (["x=typo.npy"], "typo.npy: No such file"),
    ):
        with pytest.raises(Failure, match=cause):
            parse_inputs(arguments)
