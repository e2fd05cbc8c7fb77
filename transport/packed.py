"""A value that its writer lays out in a vault, as the very result that readers will be sent.

A store on the same host then keeps that vault, and neither copies nor looks at each tensor.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from . import live
from .dtypes import UINT8, Array
from .encode import encode_on_host
from .errors import InvalidArgumentError
from .head import read_head
from .limits import SMALL
from .memory.block import PAGE, whole_pages
from .memory.borrowed import Borrowed
from .memory.copying import copy_all
from .memory.vault import VAULT_FROM, Tenancy, Vaults
from .message import Message, Part, Prepared
from .plan import Leaf
from .resident import InVault, Resident
from .tensor import view_of
from .tree import map_tensors
from .view import View, address

_VAULTS = Vaults()


def _identity(array: Array) -> object:
    return address(array), array.shape, array.strides, array.dtype


def pack(
    key: str, value: Any, limit: float = math.inf
) -> tuple[dict[str, Any], Callable[[], None]] | None:
    """The inputs of `Packed`, and the copy that must be done before they are sent.

    None if the value is small or over `limit`, is not all on the host, or cannot have a vault.
    """
    message = encode_on_host(("result", True), value)
    if message is None or not VAULT_FROM <= message.nbytes <= limit:
        return None
    small = [_identity(a) for part in message.parts for _, a in part.pieces if a.nbytes < SMALL]
    if len(set(small)) < len(small):  # Tied weights are stored once, which a pack cannot do.
        return None
    starts: dict[object, tuple[int, Part]] = {}
    offsets, size = [], 0
    for part in message.parts:
        identity = _identity(part.pieces[0][1]) if len(part.pieces) == 1 else part
        if identity not in starts:
            starts[identity] = size, part
            size += whole_pages(part.size)
        offsets.append(starts[identity][0])
    if (tenancy := _VAULTS.open(key, size)) is None or tenancy.take(size) is None:
        return None

    def copy() -> None:
        buffer = tenancy.vault.buffer
        copy_all([c for start, part in starts.values() for c in part.copies(buffer, start)], size)

    image = InVault(View(np.ndarray(size, np.uint8, tenancy.owner), UINT8), tenancy, 0)
    return {
        "head": message.head,
        "inline": message.inline,
        "offsets": offsets,
        "image": image,
    }, copy


class Packed(Prepared):
    """`image` has each part of the frame at its offset. `tenancy` is None if it came as a copy."""

    def __init__(self, head: bytes, inline: bytes, offsets: list[int], image: Array) -> None:
        self._head, self._inline, self._image = head, inline, image
        self._offsets = offsets
        try:
            self._parsed = parsed = read_head(head)
            places = set(zip(offsets, parsed.sizes, strict=True))
            frame = parsed.frame
            sound = parsed.root == "result" and parsed.last and type(inline) is bytes
            sound &= not (frame.body or frame.inline or frame.response.id)
            sound &= image.dtype == UINT8.numpy and image.ndim == 1
            sound &= all(not at % PAGE and 0 <= at <= len(image) - size for at, size in places)
        except (AttributeError, TypeError, ValueError):
            sound = False
        if not sound:
            raise InvalidArgumentError("the packed value is malformed")
        self._plan = parsed.plan or parsed.make_plan()
        self.nbytes = self._plan.nbytes - parsed.nbytes + sum(size for _, size in places)
        self.cost = max(self.nbytes, len(head) + len(inline))
        self.tenancy: Tenancy | None = None
        owner = live.owner_of(image)
        if owner is not None and isinstance(home := owner.lease[0], Borrowed):
            self.tenancy = home.tenancy(owner, image)

    def _homes(self) -> list[Resident]:
        copies: Counter[int] = Counter()
        homes: list[Resident] = []
        for offset, size in zip(self._offsets, self._parsed.sizes, strict=True):
            view = View(self._image[offset : offset + size], UINT8)
            if self.tenancy is None:
                homes.append(Resident(view))
            else:
                homes.append(InVault(view, self.tenancy, offset, copies[offset]))
                copies[offset] += 1
        return homes

    def message(self) -> Message:
        parts = []
        for home in self._homes():
            parts.append(Part(len(home.view.array), [(0, home.view.array)]))
            parts[-1].home = home
        return Message(self._head, self._inline, parts, self._plan.nbytes)

    def unpack(self) -> Any:
        """The value, with a Resident for each tensor."""
        homes = self._homes()

        def present(view: View, leaf: Leaf) -> Resident:
            view.weak = leaf.weak
            home = homes[leaf.part - 1] if leaf.fills_part and leaf.in_place else None
            if isinstance(home, InVault):
                return InVault(view, home.tenancy, home.offset, home.copy)
            return Resident(view)

        value = self._plan.build([self._inline, *(home.view.array for home in homes)], present)
        return map_tensors(value, _resident, "value")


def _resident(tensor: Any, path: object) -> Resident:
    return tensor if isinstance(tensor, Resident) else Resident(view_of(tensor))
