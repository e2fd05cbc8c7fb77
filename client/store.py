"""The store's operations as calls, for both clients."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, Self, TypedDict

from ..protos import tensorwire_pb2 as pb
from ..transport import builtin, selection
from ..transport.device import DeviceLike
from ..transport.errors import Error, of_call
from ..transport.interrupts import insist, raise_if_interrupt
from ..transport.keywords import check_keywords
from ..transport.packed import pack
from ..transport.targets import Targets
from ..transport.upload import Upload
from .call import DUPLEX, END, UNARY, Call, Inputs, Options
from .lanes.lane import Lane

NewCall = Callable[[pb.CallKind, str, Inputs, Options], Call]


class GetOptions(TypedDict, total=False):
    version: int | None
    """The default is the newest."""
    select: Any
    """Names, a mapping of names to slices, or the slices of a value that is one tensor."""
    into: Any
    """A torch module to load, or tensors to fill. It must have every one that is selected."""
    framework: str | None
    device: DeviceLike | None
    copy: bool
    """False shares the store's GPU memory in place. Nothing may write to it then."""
    timeout: float | None


class Write:
    """The context of one put or delete.

    A write that ended without an answer may still be on its way to the store, and could land after
    a later one. So each write has an id, and carries the ids of its client's `abandoned` writes.
    The store commits none of those from then on.
    """

    def __init__(self, abandoned: dict[bytes, None], key: str, timeout: float | None) -> None:
        self._abandoned, self._carried = abandoned, list(abandoned)
        self._id = os.urandom(builtin.WRITE_ID_SIZE)
        ids = b"".join([self._id, *self._carried[-builtin.MAX_ABANDONED :]])
        self.key = key
        self.inputs: dict[str, Any] = {"key": key, "ids": ids}
        self.options: Options = {"timeout": timeout}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is not None:
            self._abandoned[self._id] = None
        # After a success the store knows them all. Otherwise only the oldest are let go.
        for done in self._carried[: -builtin.MAX_ABANDONED] if failure else self._carried:
            self._abandoned.pop(done, None)


def delete(new_call: NewCall, write: Write) -> Call:
    return new_call(UNARY, builtin.DELETE, write.inputs, write.options)


def get(new_call: NewCall, key: str, options: GetOptions) -> Call:
    check_keywords(options, GetOptions)
    rest: Any = dict(options)
    try:
        select = rest.pop("select", None)
        inputs = {
            "key": key,
            "version": rest.pop("version", None),
            "select": selection.to_wire(select),
            "copy": bool(rest.pop("copy", True)),
        }
        if rest.get("into") is not None:
            rest["into"] = Targets(rest["into"], exhaustive=True, partial=select is not None)
    except Error as error:
        of_call(error)
        raise
    return new_call(UNARY, builtin.READ, inputs, rest)


def put(
    new_call: NewCall, lane: Lane | None, write: Write, value: Any, version: int | None
) -> tuple[Call, Callable[[], int] | None]:
    """The call, and the blocking step that completes it, unless that is just its `complete`."""
    try:
        inputs = write.inputs | {"version": builtin.parse_version(version)}
        if packed := _pack(lane, write.key, value):
            laid_out, copy = packed
            call = new_call(UNARY, builtin.PUT_PACKED, inputs | laid_out, write.options)
            return call, copy and functools.partial(_copy_and_call, copy, call)
        upload = Upload(value) if lane is None else Upload(value, lane.max_memory)
        inputs["size"] = upload.size
        if upload.is_small:
            inputs["items"] = list(upload.items())
            return new_call(UNARY, builtin.PUT_PIECES, inputs, write.options), None
    except Error as error:
        of_call(error)
        raise
    inputs["nbytes"] = upload.nbytes
    call = new_call(DUPLEX, builtin.UPLOAD, inputs, write.options)
    return call, functools.partial(feed, call, upload.items())


def _pack(
    lane: Lane | None, key: str, value: Any
) -> tuple[dict[str, Any], Callable[[], None] | None] | None:
    if lane is None:
        return None
    shares = lane.session is not None and lane.session.same_user
    try:
        return pack(key, value, lane.max_memory / 2 if shares else 0)
    except Error as error:  # It is an iterator, or has a fault that the other way names better.
        raise_if_interrupt(error)
        return None


def _copy_and_call(copy: Callable[[], None], call: Call) -> Any:
    try:
        copy()
        return call.complete()
    except BaseException:
        insist(call.close)
        raise


def feed(call: Call, items: Iterable[Any]) -> Any:
    """The whole of a two-way call that takes items and has one result."""
    try:
        call.start()
        for item in items:
            if not call.send(call.encode_item(item)):
                break
            del item
        else:
            call.send(call.encode_item(END))
        result = call.complete()
        call.close()
        return result
    except BaseException:
        insist(call.close)
        raise
