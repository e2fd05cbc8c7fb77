"""A method with one request, taken straight from gRPC's core on grpcio's serving thread.

That thread calls the tag of each event that it does not know. A tag returns its RPC once that is
over, or else None, and a sequence of callbacks.
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc

from ..transport.errors import Error, UnsupportedError, status
from ..transport.grpc_core import CORE
from ..transport.limits import SMALL
from ..transport.shortage import no_memory
from ..transport.workers import WORKERS

# It returns the only response, or else sends all of them itself. An Error becomes the status.
Handler = Callable[[bytes, "CoreRpc"], bytes | None]
_Outcome = tuple[object, tuple[()]]

_log = logging.getLogger("tensorwire")


class CoreMethod:
    """Make it before the server starts, and call `expect` once afterwards.

    `admit` sees the path and the headers before the request is read, and may raise an Error.
    """

    def __init__(
        self, server: Any, path: str, admit: Callable[[str, Any], None], handler: Handler
    ) -> None:
        self._state, self._path, self._admit, self._handler = server._state, path, admit, handler
        self._state.server.register_method(path)

    def expect(self) -> None:
        state = self._state
        with state.lock:
            if state.stage.name == "STARTED":
                queue = state.completion_queue
                state.server.request_registered_call(queue, queue, self._path, self._on_call)

    def _on_call(self, event: Any) -> _Outcome:
        try:
            if event.success:
                self._begin(event)
        finally:
            self.expect()
        return None, ()

    def _begin(self, event: Any) -> None:
        rpc = CoreRpc(event)
        with self._state.lock:
            self._state.rpc_states.add(rpc)  # The serving thread outlasts all of these.
        try:
            self._admit(self._path, event.invocation_metadata)
            rpc.read_request(self._handler)
        except Error as error:
            rpc.end(*status(error))


class CoreRpc:
    """It has those methods of a ServicerContext that a call needs."""

    def __init__(self, event: Any) -> None:
        self._event, self._call = event, event.call
        self._opening: tuple[Any, ...] = (CORE.SendInitialMetadataOperation(None, 0),)
        self._active = True
        self._due = 0  # Batches under way. One is until the RPC closes, and none starts after that.
        self._lock = threading.Lock()
        self._sending = threading.Lock()  # Held while a message is under way.
        self._start((CORE.ReceiveCloseOnServerOperation(0),), self._on_close)

    def is_active(self) -> bool:
        return self._active

    def time_remaining(self) -> float:
        return max(float(self._event.call_details.deadline) - time.time(), 0)

    def invocation_metadata(self) -> Any:
        return self._event.invocation_metadata

    def peer(self) -> str:
        return str(self._call.peer(), "utf-8")

    def cancel(self) -> None:
        self._call.cancel()

    def read_request(self, handler: Handler) -> None:
        self._start((CORE.ReceiveMessageOperation(0),), partial(self._on_request, handler))

    def send(self, data: bytes, last: bool) -> bool:
        """It waits only for the message before. False once the RPC is over."""
        operations = [CORE.SendMessageOperation(data, 0)]
        if last:
            operations.append(CORE.SendStatusFromServerOperation(None, 0, b"", 0))
        going_on = self._send(operations, last)
        if last and len(data) > SMALL:  # A server that is stopping gives only calls their grace.
            with self._sending:
                pass
        return going_on

    def end(self, code: grpc.StatusCode, details: str = "") -> None:
        if self._active:
            ending = CORE.SendStatusFromServerOperation(None, code.value[0], details.encode(), 0)
            self._send([ending], last=True)

    def _send(self, operations: list[Any], last: bool) -> bool:
        started = False
        self._sending.acquire()
        try:
            started = self._start((*self._opening, *operations), self._on_sent, last)
        finally:
            if not started:
                self._sending.release()
        self._opening = ()
        return started and not last

    def _start(self, batch: tuple[Any, ...], tag: Callable[..., Any], last: bool = False) -> bool:
        with self._lock:
            if not self._active:
                return False
            self._call.start_server_batch(batch, tag)
            self._due += 1
            self._active = not last
            return True

    def _on_request(self, handler: Handler, event: Any) -> _Outcome:
        try:
            if (request := event.batch_operations[0].message()) is None:
                raise UnsupportedError("the RPC has no request")
            WORKERS.start(partial(self._run, handler, request))
        except Error as error:
            self.end(error.code, f"at the server, {error}")
        return self._settle()

    def _run(self, handler: Handler, request: bytes) -> None:
        try:
            if (response := handler(request, self)) is not None:
                self.send(response, last=True)
            self.end(grpc.StatusCode.OK)
        except Error as error:
            self.end(*status(error))
        except MemoryError as error:
            self.end(*status(no_memory("server", error)))
        except Exception:
            _log.exception("an RPC failed")
            self.end(grpc.StatusCode.UNKNOWN, "the server failed: see its log")
        finally:
            if self._active:  # Not even a status could be sent.
                self.cancel()

    def _on_sent(self, event: Any) -> _Outcome:
        self._sending.release()
        return self._settle()

    def _on_close(self, event: Any) -> _Outcome:
        return self._settle(closed=True)

    def _settle(self, closed: bool = False) -> _Outcome:
        with self._lock:
            self._active &= not closed
            self._due -= 1
            return None if self._due else self, ()
