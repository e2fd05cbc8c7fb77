"""Reading the structure of a peer's value, and putting the value together from its leaves."""

import itertools
import struct
import time
from collections.abc import Sequence
from typing import Any

from ..protos import tensorwire_pb2 as pb
from . import columns, dtypes, places, state_dicts
from .errors import Error, InvalidArgumentError
from .limits import Tally, check_tensor_count
from .outline import CONTAINERS, KEYED, PLAIN, STATE_DICT

Path = tuple[str | int, ...]

_HOST = b"", "", False
_FEW_KEYS = 1024
_SECONDS_A_KEY = 5e-6  # Of CPU time, and fifty times what an honest key takes.


class Template(Tally):
    """Every node has a slot, and the items of a container have adjacent ones.

    A `compact` frame is only an outline. Any other has its plain values and its geometry in it.
    """

    def __init__(self, frame: pb.Frame, root: str, compact: bool) -> None:
        self.depth = self.values = 0
        self.root = root
        self.placed = False  # Some tensor was on a GPU, or placed by name.
        self.slots: list[Any] = [None]
        self.rows = 0  # How many mappings are made from lists that came item by item.
        # For each: its slot, path, kind, dtype, data if that is in the frame, origin, and the
        # number of mappings that are made for each of its elements.
        self.leaves: list[tuple[Any, ...]] = []
        self.geometry: list[int] = []
        self.plain_slots: list[int] = []
        self._compact = compact
        self._patience = 1.0  # Seconds, for keys.
        self._codes = ["<"]
        self._strings: list[tuple[int, bool]] = []  # Its place among the plain values; is it text.
        self._containers: list[tuple[int, str, Any, int, int]] = []  # Each after those in it.
        self._metadata: dict[int, str] = {}  # By the slot of each state dict.
        try:
            if root == "inputs":
                self._container(frame.request.inputs, "mapping", 0, ())
            else:
                self._node(frame.response.outputs if root == "result" else frame.item.value, 0, ())
        except Error as error:
            places.name(error, root)
            raise
        self.fixed = struct.Struct("".join(self._codes))  # The plain values, but for strings.
        del self._codes

    def _node(self, node: pb.Value, slot: int, path: Path, rows: int = 0) -> None:
        """`rows` counts the enclosing lists of mappings that are as long as this node."""
        kind = node.WhichOneof("kind")
        if kind is None:
            return
        if kind in CONTAINERS:
            values = getattr(node, kind)
            self._container(values.items, kind, slot, path, rows)
            if kind == "mapping" and (metadata := values.torch_metadata):
                self._metadata[slot] = metadata
                self._containers[-1] = (slot, STATE_DICT, *self._containers[-1][2:])
        elif kind == "big_integer":
            self.slots[slot] = int.from_bytes(node.big_integer, "little", signed=True)
        elif kind not in PLAIN:
            self._leaf(getattr(node, kind), kind, slot, path, rows)
        elif self._compact:
            if kind in ("text", "binary"):
                self._strings.append((len(self.plain_slots), kind == "text"))
            self.plain_slots.append(slot)
            self._codes.append(PLAIN[kind])
        else:
            self.slots[slot] = getattr(node, kind)

    def _container(self, nodes: Any, kind: str, slot: int, path: Path, rows: int = 0) -> None:
        count, first, keyed = len(nodes), len(self.slots), kind in KEYED
        self.enter(count)
        if kind == "list":
            self.rows += rows * count
        rows = rows + (kind == "rows") if kind in columns.AS_LONG_AS_THE_FIRST else 0
        self.slots += [None] * count
        if keyed and count > _FEW_KEYS:
            self._try_keys([node.name or read_key(node) for node in nodes])
        keys: dict[str | int, None] = {}
        for index, node in enumerate(nodes[:]):
            key = node.name or read_key(node) if keyed else index
            try:
                if keyed:
                    if key in keys:
                        raise InvalidArgumentError("the key is repeated")
                    keys[key] = None
                self._node(node, first + index, (*path, key), 0 if index else rows)
            except Error as error:
                places.add(error, key)
                raise
        self.depth -= 1
        self._containers.append((slot, kind, tuple(keys), first, first + count))

    def _try_keys(self, keys: list[str | int]) -> None:
        """Python does not salt the hashes of ints, so chosen ones fill a dict in quadratic time."""
        table: dict[str | int, None] = {}
        start = time.thread_time()
        self._patience += _SECONDS_A_KEY * len(keys)
        for at in range(0, len(keys), _FEW_KEYS):
            table.update(zip(keys[at : at + _FEW_KEYS], itertools.repeat(None)))
            if time.thread_time() - start > self._patience:
                raise InvalidArgumentError("its int keys collide in a dict: use text keys")
        self._patience -= time.thread_time() - start

    def _leaf(self, tensor: pb.Tensor, kind: str, slot: int, path: Path, rows: int) -> None:
        check_tensor_count(len(self.leaves) + 1)
        dtype = dtypes.BY_WIRE.get(tensor.dtype) if kind in ("tensor", "run") else dtypes.UINT8
        if dtype is None:
            raise dtypes.cannot_convert(f"wire type {tensor.dtype}", "a tensorwire dtype")
        data = None
        if not self._compact:
            shape = tensor.shape[:]
            self.geometry += tensor.part, tensor.offset, tensor.size, len(shape), *shape
            data = None if tensor.HasField("part") else tensor.data
        origin = tensor.gpu, tensor.committed, tensor.weak_type
        if origin == _HOST:
            origin = _HOST
        else:
            self.placed = True
        self.leaves.append((slot, path, kind, dtype, data, origin, rows))

    def read_plain(self, inline: bytes, at: int) -> Sequence[Any]:
        """The plain values of a compact frame: all that has a fixed size, then the strings."""
        try:
            plain = self.fixed.unpack_from(inline, at)
            if not self._strings:
                return plain
            values = list(plain)
            at += self.fixed.size
            for index, is_text in self._strings:
                data = inline[at : (at := at + values[index])]
                values[index] = data.decode() if is_text else data
            if at <= len(inline):
                return values
        except (struct.error, UnicodeDecodeError):
            pass
        raise InvalidArgumentError(f"{self.root}: its plain values are cut short, or not UTF-8")

    def assemble(self, values: list[Any]) -> Any:
        """`values` has a value in every slot but the containers'."""
        for slot, kind, keys, first, last in self._containers:
            if kind == "mapping":
                mapping = values[slot] = {}
                for key in keys:
                    mapping[key] = values[first]
                    first += 1
            elif kind == "list":
                values[slot] = values[first:last]
            elif kind == "tuple":
                values[slot] = tuple(values[first:last])
            elif kind == STATE_DICT:
                items = zip(keys, values[first:last], strict=True)
                values[slot] = state_dicts.from_json(items, self._metadata[slot])
            else:
                values[slot] = columns.join(kind, keys, values[first:last])
        return values[0]


def read_key(node: pb.Value) -> str | int:
    kind = node.WhichOneof("key")
    if kind is None:
        raise InvalidArgumentError("an item of the mapping has no key")
    return node.name if kind == "name" else node.index
