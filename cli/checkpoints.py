"""Which file of a folder holds a model's weights.

Saving a model into a folder twice can leave the files of both saves there. The rules here are
those of transformers' `from_pretrained`, so that the command picks the same weights as it does.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path

_WEIGHTS, _INDEX = ".safetensors", ".safetensors.index.json"
# In the order in which transformers looks for them. The last two are pickles, which the reader
# refuses. They are listed so that no other file is read in their place.
_USUAL_NAMES = (
    *(f"model{_WEIGHTS}", f"model{_INDEX}"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# One rank of a distributed job wrote such a file, and it has that rank's slice of each tensor.
_OF_ONE_RANK = re.compile(r"shard-\d{5}-model-\d{5}-of-\d{5}\.safetensors")
_ONE_OF_SEVERAL = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.")


def is_shard(file: Path) -> bool:
    return bool(_ONE_OF_SEVERAL.search(file.name) or _OF_ONE_RANK.fullmatch(file.name))


def inside(folder: Path, name: str) -> Path:
    """The file that an index or a config names. It may be a link to anywhere, as in a cache."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"it names '{name}', which is outside its folder")
    return folder / name


def weights_in(folder: Path) -> Path:
    """The file with the weights, or the index of their shards. Otherwise a ValueError."""
    files = _candidates(folder)
    if any(_OF_ONE_RANK.fullmatch(file.name) for file in files):
        raise ValueError(
            "it is a distributed checkpoint, with a slice of each tensor in each rank's file: "
            "load it with transformers, and save it again whole"
        )
    if (name := _named_in_config(folder)) is not None:
        return inside(folder, name)
    for name in _USUAL_NAMES:
        if (folder / name).is_file():
            return folder / name
    return _only_checkpoint(files)


def left_out(folder: Path, read: Collection[Path]) -> list[str]:
    """The names of the folder's other checkpoints. An index stands for its shards."""
    others = [file for file in _candidates(folder) if file not in read]
    return [file.name for file in [file for file in others if not is_shard(file)] or others]


def _candidates(folder: Path) -> list[Path]:
    files = (file for file in folder.iterdir() if not file.name.startswith("."))
    return sorted(file for file in files if file.name.lower().endswith((_WEIGHTS, _INDEX)))


def _named_in_config(folder: Path) -> str | None:
    try:
        name = json.loads((folder / "config.json").read_bytes())["transformers_weights"]
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None  # The config names no file, or it is some other program's config.
    if not isinstance(name, str | None):
        raise ValueError('"transformers_weights" in its config.json is not the name of a file')
    return name


def _only_checkpoint(files: list[Path]) -> Path:
    """For a folder of some other library, whose order of preference is unknown."""
    if not files:
        raise ValueError("it is a folder with no .safetensors file")
    indexes = [file for file in files if file.name.lower().endswith(_INDEX)]
    # An index and a file that differ only in their endings are two saves of the same model.
    twins = [file for file in files if file.with_name(f"{file.name}.index.json") in indexes]
    found = indexes + twins or files
    if all(map(is_shard, found)):
        raise ValueError(f"it has shards such as {found[0].name}, but no index of them")
    if len(found) > 1:
        raise ValueError(f"it has both {found[0].name} and {found[1].name}: name one file")
    return found[0]
