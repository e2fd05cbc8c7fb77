"""Taking a value apart into its arrays, its plain values, and tokens for its structure.

Equal tokens mean an equal outline, which is written once. With equal shapes too, so is the layout.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import columns, frameworks, places, state_dicts, strings
from .columns import Columns
from .dtypes import BY_NUMPY, UINT8, Array
from .errors import Error, InvalidArgumentError, ResourceExhaustedError
from .frameworks import SELF_SUFFICIENT
from .gpu.devices import DEVICES
from .gpu.events import mark
from .gpu.staging import GpuPart
from .layout import Layout
from .limits import MAX_VALUES, Tally, check_header
from .loan import Loan
from .memo import Memo, by_type
from .message import Message, Part, Prepared, to_bytes
from .outline import PLACED, STATE_DICT, Outline, Root
from .resident import Resident
from .tensor import Tensor, view_of
from .view import Origin, View

_SHORT_STRING = 256  # Longer ones travel as tensors do.
_UNKNOWN_GPU = bytes(16)
_OUTLINES: Memo[tuple[Any, ...], Outline] = Memo()


def encode(root: Root, value: Any) -> Message:
    """A message for `value`. Its larger tensors are read only when it is staged or sent."""
    if isinstance(value, Prepared) and root == ("result", True):
        return value.message()
    try:
        return _message(_Walk(root, value))
    except ResourceExhaustedError:
        pass  # Columns count for more items and tensors than they stand for.
    return encode_by_item(root, value)


def encode_by_item(root: Root, value: Any) -> Message:
    """With no list in columns, so that it can be spelled out."""
    return _message(_WalkByItem(root, value))


def encode_on_host(root: Root, value: Any) -> tuple[Message, int] | None:
    """With its count of items. None, and nothing moves, if it has a loan or a GPU tensor."""
    walk = _Walk(root, value)
    return None if walk.loans or walk.marks else (_message(walk), walk.values)


def _message(walk: "_Walk") -> Message:
    key, arrays = tuple(walk.tokens), walk.arrays
    outline = _OUTLINES.get(key)
    if outline is None:
        outline = Outline(key)
        _OUTLINES.remember(key, outline, len(outline.data) + 16 * len(arrays))
    layout = outline.layout
    if layout is None or layout.extents != walk.extents:
        layout = outline.layout = Layout(outline, walk.extents)
    pieces = []
    for index in layout.inline:
        array = arrays[index]
        plain = type(array) is np.ndarray and array.dtype.isnative
        pieces.append(array.tobytes() if plain else _to_bytes(array))
    if walk.plain:
        pieces.append(outline.pack_plain(*walk.plain))
        inline = b"".join(pieces + walk.strings)
        check_header(layout.header_size + len(inline))
    else:
        inline = b"".join(pieces)
    message = Message(layout.head, inline, (), layout.nbytes)
    if layout.parts:
        message.parts, message.more = _parts(layout, walk), outline.more
    for loan in walk.loans:  # Only now that the whole value has been accepted.
        loan.end("sent")
    return message


def _parts(layout: Layout, walk: "_Walk") -> list[Part]:
    arrays, parts = walk.arrays, []
    if bytes in map(type, arrays):
        arrays = list(map(_to_array, arrays))
    for size, pieces in layout.parts:
        first = pieces[0][1]
        part: Part
        if type(arrays[first]) is View:
            part = GpuPart(arrays[first])
        elif len(pieces) == 1:
            part = Part(size, [(0, arrays[first])])
        else:
            offsets, indices = zip(*pieces, strict=True)
            part = Part(size, list(zip(offsets, map(arrays.__getitem__, indices), strict=True)))
        if walk.homes and len(pieces) == 1:
            part.home = walk.homes.get(first)
        if walk.origins:
            part.origins = [walk.origins[index] for _, index in pieces if index in walk.origins]
        parts.append(part)
    return parts


def _to_array(array: Array | View | bytes) -> Array | View:
    return np.frombuffer(array, np.uint8) if isinstance(array, bytes) else array


def _to_bytes(array: Array | View | bytes) -> bytes:
    if isinstance(array, bytes):
        return array
    if isinstance(array, View):
        return b"".join(GpuPart(array).chunks()) if array.array.size else b""
    return to_bytes(array)


class _Walk(Tally):
    """The tokens are those that `Outline` reads, and the extents those that `Layout` does."""

    homes: dict[int, Resident] | None = None  # By the index of the array.
    origins: dict[int, Origin] | None = None  # Likewise.
    loans: tuple[Loan, ...] = ()
    marks: dict[int, tuple[Any, ...]] | None = None
    patience = MAX_VALUES // 2  # For items that are looked at in vain, in search of columns.

    def __init__(self, root: Root, value: Any) -> None:
        self.depth = self.values = 0
        self.tokens: list[Any] = [root]
        self.arrays: list[Any] = []  # An Array or bytes on the host, a View on a GPU.
        self.extents: list[Any] = []
        self.plain: list[Any] = []  # Numbers, and the lengths of `strings`.
        self.strings: list[bytes] = []
        try:
            (_STEPS.get(type(value)) or _find_step(value))(self, value)
        except Error as error:
            places.name(error, root[0])
            raise

    def unpacked(self, value: Any) -> None:
        (_STEPS.get(type(value)) or _find_step(value))(self, value)

    def ordered_dict(self, mapping: Mapping[Any, Any]) -> None:
        # Inputs become keyword arguments, which have no place for metadata.
        metadata = "" if self._is_at_inputs() else state_dicts.to_json(mapping)
        if metadata:
            self.tokens += STATE_DICT, metadata
        self.mapping(mapping, by_item=bool(metadata))

    def mapping(self, mapping: Mapping[Any, Any], by_item: bool = False) -> None:
        is_long = len(mapping) >= columns.PAIRS_FROM
        if is_long and not by_item and self._in_columns(mapping := dict(mapping)):
            return
        items = list(mapping.items())
        self.enter(len(items))
        tokens = self.tokens
        tokens += "mapping", len(items)
        for key, value in items:
            tokens.append(key if type(key) is str else plain_key(key))
            try:
                (_STEPS.get(type(value)) or _find_step(value))(self, value)
            except Error as error:
                places.add(error, key)
                raise
        self.depth -= 1

    def sequence(self, sequence: list[Any] | tuple[Any, ...]) -> None:
        items = tuple(sequence)
        kind = "list" if isinstance(sequence, list) else "tuple"
        if len(items) >= columns.FROM and kind == "list" and self._in_columns(items):
            return
        self.enter(len(items))
        self.tokens += kind, len(items)
        for index, value in enumerate(items):
            try:
                (_STEPS.get(type(value)) or _find_step(value))(self, value)
            except Error as error:
                places.add(error, index)
                raise
        self.depth -= 1

    def _is_at_inputs(self) -> bool:
        return not self.depth and self.tokens[0][0] == "inputs"

    def _in_columns(self, items: tuple[Any, ...] | dict[Any, Any]) -> bool:
        if self.patience <= 0 or self._is_at_inputs():
            return False
        made = Columns(self)
        if not made.take(items):
            self.patience -= made.values - self.values
            return False
        self.tokens += made.tokens
        self.extents += made.extents
        self.arrays += made.arrays
        self.values = made.values
        return True

    def boolean(self, value: bool) -> None:
        self.tokens.append("boolean")
        self.plain.append(value)

    def integer(self, value: int) -> None:
        if type(value) is not int:
            value = int.__int__(value)
        if -(1 << 63) <= value < 1 << 63:
            self.tokens.append("integer")
            self.plain.append(value)
        else:
            self.tokens += "big_integer", value

    def real(self, value: float) -> None:
        self.tokens.append("real")
        self.plain.append(value)

    def text(self, value: str) -> None:
        data = str.encode(value) if value.isascii() else strings.to_utf8([value])[0]
        self._string("text", data, len(value))

    def binary(self, value: bytes) -> None:
        self._string("binary", bytes.__bytes__(value), len(value))

    def _string(self, kind: str, data: bytes, length: int) -> None:
        if length <= _SHORT_STRING:
            self.tokens.append(kind)
            self.plain.append(len(data))
            self.strings.append(data)
        else:
            self.tokens += f"long_{kind}", UINT8
            self._bytes(data, (len(data),))

    def _bytes(self, data: bytes, shape: tuple[int, ...]) -> None:
        self.extents += len(data), shape
        self.arrays.append(data)

    def ndarray(self, array: Array) -> None:
        dtype = BY_NUMPY.get(array.dtype)
        if dtype is None:
            self.view(view_of(array))
        else:
            self.tokens.append(dtype)
            self.extents += array.nbytes, array.shape
            self.arrays.append(array)

    def resident(self, resident: Resident) -> None:
        if type(resident) is not Resident:
            self.homes = self.homes or {}
            self.homes[len(self.arrays)] = resident
        self.view(resident.view)

    def loan(self, loan: Loan) -> None:
        if loan in self.loans:
            raise InvalidArgumentError("the loan is in this value twice, and can move only once")
        self.resident(loan.peek())
        self.loans += (loan,)

    def view(self, view: View, source: object = None) -> None:
        array, dtype = view.array, view.dtype
        if view.origin is not None:
            if self.origins is None:
                self.origins = {}
            self.origins[len(self.arrays)] = view.origin
        if view.device.index is not None:
            self._gpu(view, view.device.index, source)
            return
        if view.committed or view.weak:
            self.tokens += PLACED, (b"", view.device.kind * view.committed, view.weak)
        self.tokens.append(dtype)
        if dtype.itemsize:
            self.extents += array.nbytes, array.shape
            self.arrays.append(array)
        else:
            self._bytes(strings.pack(array.reshape(-1).tolist(), dtype), array.shape)

    def _gpu(self, view: View, device: int, source: object) -> None:
        self.extents += view.array.nbytes, view.array.shape
        if not DEVICES.uuids and (name := frameworks.framework_of(source)) in SELF_SUFFICIENT:
            host = view_of(frameworks.adapter(name).to_host(source))
            self.tokens += PLACED, (_UNKNOWN_GPU, "", view.weak), host.dtype
            self.arrays.append(host.array)
            return
        if self.marks is None:
            self.marks = {}
        if device not in self.marks:
            DEVICES.resolve(view.device)
            self.marks[device] = mark(device)
        origin = DEVICES.uuids[device], "cuda" * view.committed, view.weak
        self.tokens += PLACED, origin, view.dtype
        self.arrays.append(
            View(view.array, view.dtype, view.device, view.ready + self.marks[device])
        )


class _WalkByItem(_Walk):
    patience = 0


def plain_key(key: object) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int) and not isinstance(key, bool):
        return int.__int__(key)
    raise InvalidArgumentError(f"a key must be a str or an int, not a {type(key).__name__}")


_Step = Callable[[_Walk, Any], None]

# In the order that subclasses are matched in: bool before int.
_BASIC: dict[type, _Step] = {
    type(None): lambda walk, value: walk.tokens.append(None),
    bool: _Walk.boolean,
    int: _Walk.integer,
    float: _Walk.real,
    str: _Walk.text,
    bytes: _Walk.binary,
    list: _Walk.sequence,
    tuple: _Walk.sequence,
    OrderedDict: _Walk.ordered_dict,
    Mapping: _Walk.mapping,
    Loan: _Walk.loan,
    Resident: _Walk.resident,
    View: lambda walk, value: walk.view(value.checked()),
    Prepared: lambda walk, value: walk.unpacked(value.unpack()),
    Tensor: lambda walk, value: walk.view(view_of(value)),
}
_STEPS: dict[type, _Step] = _BASIC | {dict: _Walk.mapping, np.ndarray: _Walk.ndarray}


def _find_step(value: object) -> _Step:
    step = next((step for kind, step in _BASIC.items() if isinstance(value, kind)), None)
    # numpy.float64 is a float, but it keeps its dtype as every other NumPy number does.
    if step is None or isinstance(value, np.number):
        viewer = frameworks.viewer(value)
        if viewer is None:
            remedy = ". Send its state_dict()" if hasattr(type(value), "state_dict") else ""
            raise InvalidArgumentError(
                f"cannot send a {type(value).__name__}: a value is a tensor, None, bool, int, "
                f"float, str, bytes, or a list, tuple or mapping of values{remedy}"
            )

        def step(walk: _Walk, tensor: Any) -> None:
            walk.view(viewer(tensor), tensor)

    return by_type(_STEPS, value, step)
