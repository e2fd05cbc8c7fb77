"""A value that its writer lays out as the very result that readers will be sent.

A store then does not look at each tensor. On the same host it keeps the writer's vault, and does
not copy them either.
"""

import functools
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
from .limits import QUICK_COPY, SMALL, KiB, MiB
from .memory.block import PAGE, Block, whole_pages
from .memory.borrowed import Borrowed
from .memory.copying import copy_all
from .memory.vault import VAULT_FROM, Tenancy, Vaults
from .message import Message, Part, Prepared
from .plan import Leaf
from .resident import InVault, Resident
from .tensor import view_of
from .tree import map_tensors
from .view import View, aligned_empty, identity

_VAULTS = Vaults()
_PARSED, _PARSED_PER_BYTE = 2 * KiB, 8  # What a head takes as objects.
# Without a vault it takes one more copy, which costs what an Upload does for items of this size.
_ITEM, _LARGEST_COPY = 32 * KiB, 64 * MiB


def pack(
    key: str, value: Any, largest_vault: float = math.inf
) -> tuple[dict[str, Any], Callable[[], None] | None] | None:
    """The inputs of `Packed`, and any copy that must be done before they are sent.

    None if the value is not all on the host, or an Upload does better.
    """
    if (encoded := encode_on_host(("result", True), value)) is None:
        return None
    message, items = encoded
    in_vault = VAULT_FROM <= message.nbytes <= largest_vault
    if not in_vault and message.nbytes > min(max(VAULT_FROM, _ITEM * items), _LARGEST_COPY):
        return None
    small = [identity(a) for part in message.parts for _, a in part.pieces if a.nbytes < SMALL]
    if len(set(small)) < len(small):  # Tied weights are stored once, which a pack cannot do.
        return None
    starts: dict[object, tuple[int, Part]] = {}
    offsets, size = [], 0
    for part in message.parts:
        same = identity(part.pieces[0][1]) if len(part.pieces) == 1 else part
        if same not in starts:
            starts[same] = size, part
            size += whole_pages(part.size)
        offsets.append(starts[same][0])

    def copy(buffer: Any) -> None:
        copy_all([c for start, part in starts.values() for c in part.copies(buffer, start)], size)

    inputs = {"head": message.head, "inline": message.inline, "offsets": offsets}
    if not in_vault:
        image = np.zeros(size, np.uint8)
        if size > QUICK_COPY:  # The caller may be an event loop, which must leave this to a thread.
            return inputs | {"image": image}, functools.partial(copy, image)
        copy(image)
        return inputs | {"image": image}, None
    if (room := _in_vault(_VAULTS, key, size)) is None:
        return None

    def fill() -> None:
        room.tenancy.prepare(0)
        copy(room.view.array)

    return inputs | {"image": room}, fill


def _in_vault(vaults: Vaults, key: str, size: int) -> InVault | None:
    if (tenancy := vaults.open(key, size)) is None or tenancy.take(size) is None:
        return None
    return InVault(View(np.ndarray(size, np.uint8, tenancy.owner), UINT8), tenancy, 0)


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
            sound &= len(image) <= sum(whole_pages(size) for _, size in places)
        except (AttributeError, TypeError, ValueError):
            sound = False
        if not sound:
            raise InvalidArgumentError("the packed value is malformed")
        self._plan = parsed.plan
        self.nbytes = self._plan.nbytes - parsed.nbytes + sum(size for _, size in places)
        self.nbytes += max(0, len(inline) - self._plan.inline_size - self._plan.template.fixed.size)
        self.cost = max(self.nbytes, _PARSED + _PARSED_PER_BYTE * len(head) + len(inline))
        self.tenancy: Tenancy | None = None
        owner = live.owner_of(image)
        if type(owner) is Block and isinstance(home := owner.home, Borrowed):
            self.tenancy = home.tenancy(owner, image)

    def settle(self, vaults: Vaults, key: str) -> None:
        """Move an image that came as a copy out of the memory that it was received in."""
        if self.tenancy is None:
            size = len(self._image)
            room = _in_vault(vaults, key, size) if size >= VAULT_FROM else None
            if room is not None:
                room.tenancy.prepare(0)
            image = aligned_empty((size,), UINT8.numpy) if room is None else room.view.array
            copy_all([(image, self._image)], size)
            self._image, self.tenancy = image, None if room is None else room.tenancy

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
