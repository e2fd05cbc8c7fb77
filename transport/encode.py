"""Taking a value apart into its arrays, and a flat list of tokens for everything else.

Equal tokens mean an equal head, so layout.py's work is done once for each structure.
"""

import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..protos import tensorwire_pb2 as pb
from . import frameworks, places, strings
from .dtypes import BY_NUMPY, Array
from .errors import Error, InvalidArgumentError
from .frameworks import SELF_SUFFICIENT
from .gpu.copies import GpuPart, mark
from .gpu.devices import DEVICES
from .layout import LONG_BINARY, LONG_TEXT, PLACED, Layout, Root
from .limits import Tally
from .loan import Loan
from .memo import Memo
from .message import Message, Part, Prepared, native
from .resident import Resident
from .tensor import Tensor, view_of
from .view import View

_SHORT_STRING = 256  # Longer ones travel as tensors do.
_DOUBLE = struct.Struct("d")  # As floats, 0.0 would equal -0.0 and a NaN nothing.
_UNKNOWN_GPU = bytes(16)
_LAYOUTS: Memo[tuple[Any, ...], Layout] = Memo()


def encode(root: Root, value: Any) -> Message:
    """A message for `value`. Its larger tensors are read only when it is staged or sent."""
    if isinstance(value, Prepared) and root == ("result", True):
        return value.message()
    return _message(_Walk(root, value))


def encode_on_host(root: Root, value: Any) -> Message | None:
    """None, with nothing moved, if the value has a loan or a GPU tensor."""
    walk = _Walk(root, value)
    return None if walk.loans or walk.marks else _message(walk)


def _message(walk: "_Walk") -> Message:
    key, arrays = tuple(walk.tokens), walk.arrays
    layout = _LAYOUTS.get(key)
    if layout is None:
        layout = Layout(key)
        _LAYOUTS.remember(key, layout, len(layout.head))
    inline = []
    for index in layout.inline:
        array = arrays[index]
        plain = type(array) is np.ndarray and array.dtype.isnative
        inline.append(array.tobytes() if plain else _to_bytes(array))
    message = Message(layout.head, b"".join(inline), (), layout.nbytes)
    if layout.parts:
        message.parts, message.more = _parts(layout, walk), layout.more
    if walk.loans:
        walk.move_loans()
    return message


def _parts(layout: Layout, walk: "_Walk") -> list[Part]:
    arrays, parts = walk.arrays, []
    for size, pieces in layout.parts:
        first = pieces[0][1]
        part: Part
        if type(arrays[first]) is View:
            part = GpuPart(arrays[first])
        elif len(pieces) == 1:
            part = Part(size, [(0, arrays[first])])
        else:
            part = Part(size, [(offset, arrays[index]) for offset, index in pieces])
        if walk.homes and len(pieces) == 1:
            part.home = walk.homes.get(first)
        parts.append(part)
    return parts


def encode_inline(root: Root, value: Any) -> pb.Frame:
    """A frame in which every tensor has its own `data`."""
    walk = _Walk(root, value)
    walk.move_loans()
    return pb.Frame.FromString(Layout(walk.tokens, lambda i: _to_bytes(walk.arrays[i])).head)


def _to_bytes(array: Array | View) -> bytes:
    if isinstance(array, View):
        return b"".join(GpuPart(array).chunks()) if array.array.size else b""
    return (array if array.dtype.isnative else array.astype(native(array))).tobytes()


class _Walk(Tally):
    """The tokens are those that `Layout` reads: for each value its kind, then what it needs."""

    __slots__ = ("arrays", "homes", "loans", "marks", "tokens")

    def __init__(self, root: Root, value: Any) -> None:
        self.depth = self.values = 0
        self.homes: dict[int, Resident] | None = None  # By the index of the array.
        self.loans: tuple[Loan, ...] = ()
        self.marks: dict[int, tuple[Any, ...]] | None = None
        self.tokens: list[Any] = [root]
        self.arrays: list[Any] = []  # An Array on the host, a View on a GPU.
        try:
            (_STEPS.get(type(value)) or _find_step(value))(self, value)
        except Error as error:
            places.name(error, root[0])
            raise

    def unpacked(self, value: Any) -> None:
        (_STEPS.get(type(value)) or _find_step(value))(self, value)

    def mapping(self, mapping: Mapping[Any, Any]) -> None:
        items = list(mapping.items())
        self.enter(len(items))
        tokens = self.tokens
        tokens += dict, len(items)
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
        self.enter(len(items))
        self.tokens += list if isinstance(sequence, list) else tuple, len(items)
        for index, value in enumerate(items):
            try:
                (_STEPS.get(type(value)) or _find_step(value))(self, value)
            except Error as error:
                places.add(error, index)
                raise
        self.depth -= 1

    def text(self, value: str) -> None:
        if len(value) <= _SHORT_STRING:
            self.tokens += str, str.__str__(value)
        else:
            self._blob(LONG_TEXT, strings.to_utf8([value])[0])

    def binary(self, value: bytes) -> None:
        if len(value) <= _SHORT_STRING:
            self.tokens += bytes, bytes(value)
        else:
            self._blob(LONG_BINARY, value)

    def _blob(self, kind: object, data: bytes) -> None:
        self.tokens += kind, len(data)
        self.arrays.append(np.frombuffer(data, np.uint8))

    def ndarray(self, array: Array) -> None:
        dtype = BY_NUMPY.get(array.dtype)
        if dtype is None:
            self.view(view_of(array))
        else:
            self.tokens += dtype, array.shape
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

    def move_loans(self) -> None:
        """Only once the whole value has been accepted."""
        for loan in self.loans:
            loan.end("sent")

    def view(self, view: View, source: object = None) -> None:
        if view.device.index is not None:
            self._gpu(view, view.device.index, source)
            return
        if view.committed or view.weak:
            self.tokens += PLACED, (b"", view.device.kind * view.committed, view.weak)
        if view.dtype.itemsize:
            self.tokens += view.dtype, view.array.shape
            self.arrays.append(view.array)
        else:
            self._blob(view.dtype, strings.pack(view.array, view.dtype))
            self.tokens.append(view.array.shape)

    def _gpu(self, view: View, device: int, source: object) -> None:
        if not DEVICES.uuids and (name := frameworks.framework_of(source)) in SELF_SUFFICIENT:
            host = view_of(frameworks.adapter(name).to_host(source))
            self.tokens += PLACED, (_UNKNOWN_GPU, "", view.weak), host.dtype, host.array.shape
            self.arrays.append(host.array)
            return
        if self.marks is None:
            self.marks = {}
        if device not in self.marks:
            DEVICES.resolve(view.device)
            self.marks[device] = mark(device)
        origin = DEVICES.uuids[device], "cuda" * view.committed, view.weak
        self.tokens += PLACED, origin, view.dtype, view.array.shape
        self.arrays.append(
            View(view.array, view.dtype, view.device, view.ready + self.marks[device])
        )


def plain_key(key: object) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, int) and not isinstance(key, bool):
        return int.__int__(key)
    raise InvalidArgumentError(f"a key must be a str or an int, not a {type(key).__name__}")


_Step = Callable[[_Walk, Any], None]

# In the order that subclasses are matched in: bool before int.
_BASIC: dict[type, _Step] = {
    type(None): lambda walk, value: walk.tokens.extend((None, None)),
    bool: lambda walk, value: walk.tokens.extend((bool, value)),
    int: lambda walk, value: walk.tokens.extend((int, int.__int__(value))),
    float: lambda walk, value: walk.tokens.extend((float, _DOUBLE.pack(value))),
    str: _Walk.text,
    bytes: _Walk.binary,
    list: _Walk.sequence,
    tuple: _Walk.sequence,
    Mapping: _Walk.mapping,
    Loan: _Walk.loan,
    Resident: _Walk.resident,
    View: _Walk.view,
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
            raise InvalidArgumentError(
                f"cannot send a {type(value).__name__}: a value is a tensor, None, bool, int, "
                "float, str, bytes, or a list, tuple or mapping of values"
            )

        def step(walk: _Walk, tensor: Any) -> None:
            walk.view(viewer(tensor), tensor)

    if len(_STEPS) < 1000:  # A program may make new types without end.
        _STEPS[type(value)] = step
    return step
