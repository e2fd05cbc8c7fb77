"""A folder gives the weights that transformers loads from it, or is refused with the cause."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy
from tensorwire.cli.exits import Failure
from tensorwire.cli.reading import read

from ..optional import require, torch

INDEX = "model.safetensors.index.json"
X = np.arange(4, dtype=np.float32)


def save(folder, seed, shards=False, **options):
    transformers = require("transformers")
    torch.manual_seed(seed)
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 8, "vocab_size": 32}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    model = transformers.GPT2Model(config)
    model.save_pretrained(folder, max_shard_size="3KB" if shards else "1GB", **options)
    return model


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def name_in_config(folder, name):
    edit_json(folder / "config.json", lambda config: config.update(transformers_weights=name))


def shards_then_one_file(folder):
    save(folder, 1, shards=True)
    save(folder, 2)


def one_file_then_shards(folder):
    save(folder, 1)
    save(folder, 2, shards=True)


def one_file_copied_beside_shards(folder):
    save(folder, 1, shards=True)
    save(folder / "new", 2)
    shutil.copy(folder / "new" / "model.safetensors", folder)


def variants(folder):
    save(folder, 1, variant="fp16")
    save(folder, 2, shards=True, variant="ema")
    save(folder, 3)


def pickle_beside_shards(folder):
    torch.save(save(folder / "old", 1).state_dict(), folder / "pytorch_model.bin")
    save(folder, 2, shards=True)


def file_named_in_config(folder):
    save(folder, 1, variant="best")
    save(folder, 2)
    name_in_config(folder, "model.best.safetensors")


def index_named_in_config(folder):
    one_file_then_shards(folder)
    name_in_config(folder, INDEX)


def broken_link_beside_shards(folder):
    save(folder, 1, shards=True)
    (folder / "model.safetensors").symlink_to("gone")


def tensor_missing_from_the_index(folder):
    save(folder, 1, shards=True)
    edit_json(folder / INDEX, lambda index: index["weight_map"].pop("h.0.ln_1.weight"))


def tensor_in_two_shards(folder):
    save(folder, 1, shards=True)
    first, *_, last = sorted(folder.glob("model-*"))
    name, array = safetensors.numpy.load_file(first).popitem()
    tensors = safetensors.numpy.load(last.read_bytes()) | {name: array + 1}
    safetensors.numpy.save_file(tensors, last, {"format": "pt"})


def as_in_a_cache(folder):
    """Each file becomes a relative link to a file with no suffix, in another folder."""
    (blobs := folder.with_name("blobs")).mkdir()
    for number, file in enumerate(list(folder.iterdir())):
        if not file.is_symlink():
            file.symlink_to(os.path.relpath(file.rename(blobs / str(number)), folder))


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("fill", "note"),
    [
        (shards_then_one_file, f"model.safetensors is read, and not {INDEX}"),
        (one_file_then_shards, f"model.safetensors is read, and not {INDEX}"),
        (one_file_copied_beside_shards, f"model.safetensors is read, and not {INDEX}"),
        (variants, "and not model.fp16.safetensors"),
        (pickle_beside_shards, None),
        (file_named_in_config, "model.best.safetensors is read, and not model.safetensors"),
        (index_named_in_config, f"{INDEX} is read, and not model.safetensors"),
        (broken_link_beside_shards, f"{INDEX} is read"),
        (tensor_missing_from_the_index, "'h.0.ln_1.weight'"),
        (tensor_in_two_shards, "does not list 1 tensor in the shard that is read"),
    ],
)
def test_a_folder_gives_what_transformers_loads(tmp_path, capsys, fill, note, cached):
    fill(folder := tmp_path / "snapshot")
    if cached:
        as_in_a_cache(folder)
    theirs = require("transformers").GPT2Model.from_pretrained(folder).state_dict()
    capsys.readouterr()
    ours = dict(read(folder).tensors)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name], tensor.numpy(), strict=True)
    notes = capsys.readouterr().err
    assert note in notes if note else not notes


def test_no_other_file_stands_in_for_the_pickle_that_transformers_would_load(tmp_path):
    torch.save(save(tmp_path, 1, variant="fp16").state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(Failure, match=r"pytorch_model\.bin: it is a pickle"):
        read(tmp_path)


def fill_with(folder, names, config=None):
    for name in names:
        safetensors.numpy.save_file({"x": X}, folder / name)
    if config is not None:
        (folder / "config.json").write_text(config)


@pytest.mark.parametrize("config", [None, "[]", "not JSON", '{"transformers_weights": null}'])
def test_the_only_file_of_another_librarys_folder_is_read(tmp_path, capsys, config):
    fill_with(tmp_path, ["adapter_model.safetensors", "._adapter_model.safetensors"], config)
    np.testing.assert_array_equal(dict(read(tmp_path).tensors)["x"], X)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "named", "cause"),
    [
        ([], None, "no .safetensors file"),
        (["a.safetensors", "b.safetensors"], None, "both a.safetensors and b.safetensors"),
        (["unet.safetensors", "unet.safetensors.index.json"], None, "it has both"),
        (["model-00001-of-00002.safetensors"], None, "no index"),
        (
            ["model.safetensors", "shard-00001-model-00001-of-00001.safetensors"],
            None,
            "distributed checkpoint",
        ),
        (["model.safetensors"], "gone.safetensors", "gone.safetensors: No such file"),
        (["model.safetensors"], "../model.safetensors", "outside its folder"),
        (["model.safetensors"], ".", "Is a directory"),
        (["model.safetensors"], 5, "not the name of a file"),
    ],
)
def test_a_folder_whose_weights_are_in_doubt_is_refused(tmp_path, names, named, cause):
    fill_with(tmp_path, names, json.dumps({"transformers_weights": named}))
    with pytest.raises(Failure, match=cause):
        read(tmp_path)
