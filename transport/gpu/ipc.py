"""The cuda-ipc lane of one session: its two pools, and the proof that it works."""

import os
import threading
from secrets import token_bytes

import numpy as np

from ...protos import tensorwire_pb2 as pb
from .. import forks
from ..deadline import Deadline
from ..errors import DeadlineExceededError, Error, printable
from ..memory.notices import Notices
from ..tasks import Task
from ..view import address
from ..workers import WORKERS
from .copies import Stream
from .devices import DEVICES
from .exports import Exports
from .imports import Imports

_PATTERN = 64
_PROOF_SECONDS = 30.0  # The peer may have to start CUDA first.


class _Process:
    def __init__(self) -> None:
        self.token = token_bytes(16)  # Process ids repeat across namespaces.


_PROCESS = forks.in_child(_Process(), _Process.__init__)


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


class Ipc:
    """Each GPU is proved when it is first sent from, so a session without one never starts CUDA."""

    def __init__(self, notices: Notices) -> None:
        self.exports = Exports(notices)
        self.imports = Imports(notices)
        self._notices = notices
        self._proofs: dict[int, Task[str]] = {}  # By device.
        self._awaited: dict[int, tuple[bytes, Task[str]]] = {}  # By block.
        self._lock = threading.Lock()
        self._answering = threading.BoundedSemaphore(64)

    def why_not(self, device: int, deadline: Deadline) -> str:
        """Why the peer cannot read this GPU's memory. Empty if it can."""
        with self._lock:
            if device not in self._proofs:
                self._proofs[device] = self._challenge(device)
        try:
            return deadline.within(_PROOF_SECONDS).wait(self._proofs[device])
        except DeadlineExceededError:
            deadline.check()
            return "the peer did not answer the test"

    def _challenge(self, device: int) -> Task[str]:
        verdict: Task[str] = Task()
        pattern = np.frombuffer(token_bytes(_PATTERN), np.uint8)
        try:
            taken = self.exports.take(device, _PATTERN, self)
            if taken is None:
                raise Error("it is out of memory")
            with Stream(device) as stream:
                stream.copy(taken[1], address(pattern), _PATTERN)
        except Error as error:
            verdict.set_result(f"this GPU's memory cannot be exported: {error}")
            return verdict
        self._awaited[taken[0]] = pattern.tobytes(), verdict
        test = pb.GpuTest(block=taken[0], process=_PROCESS.token, pid_namespace=_pid_namespace())
        self._notices.send(gpu=pb.GpuNotice(test=test))
        return verdict

    def _answer(self, test: pb.GpuTest) -> None:
        answer = pb.GpuAnswer(block=test.block)
        pattern = np.zeros(_PATTERN, np.uint8)
        try:
            if test.process == _PROCESS.token:
                raise Error("it is the same process, and CUDA cannot open its own handles")
            self.imports.copy_out(test.block, [(address(pattern), _PATTERN)])
            answer.pattern = pattern.tobytes()
        except Error as error:
            answer.refusal = str(error)
            if type(error) is Error and test.pid_namespace != _pid_namespace():
                answer.refusal += " (it is in a separate PID namespace: share one)"
        finally:
            self._answering.release()
        self._notices.send(gpu=pb.GpuNotice(answer=answer))

    def _judge(self, answer: pb.GpuAnswer) -> None:
        if (awaited := self._awaited.pop(answer.block, None)) is not None:
            self.exports.give_back(answer.block)
            fault = printable(answer.refusal) or "it read back other bytes than were written"
            awaited[1].set_result("" if answer.pattern == awaited[0] else f"at the peer, {fault}")

    def handle(self, notice: pb.GpuNotice) -> None:
        """Never calls CUDA itself: this runs on the steward's thread."""
        match notice.WhichOneof("kind"):
            case "added":
                self.imports.add(notice.added)
            case "freed":
                self.exports.give_back(notice.freed)
            case "dropped" if self.imports.has(notice.dropped):
                WORKERS.submit(self.imports.drop, notice.dropped)
            case "closed":
                self.exports.closed_by_peer(notice.closed)
            case "test" if self._answering.acquire(blocking=False):
                WORKERS.submit(self._answer, notice.test)
            case "answer":
                self._judge(notice.answer)

    def abandon_proofs(self) -> None:
        for block in list(self._awaited):
            self._judge(pb.GpuAnswer(block=block, refusal="the session has ended"))

    def explain(self, deadline: Deadline) -> str:
        """Why no GPU of this process can use the lane. Empty if one can."""
        reason = DEVICES.why_none
        for device in range(len(DEVICES.uuids)):
            if not (reason := self.why_not(device, deadline)):
                break
        return reason
