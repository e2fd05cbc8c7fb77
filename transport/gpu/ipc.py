"""The cuda-ipc lane of one session: its two pools, and the proof that it works."""

import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from secrets import token_bytes
from time import monotonic

import numpy as np

from ...protos import tensorwire_pb2 as pb
from .. import forks
from ..deadline import Deadline
from ..dtypes import UINT8
from ..errors import Error, UnsupportedError, printable
from ..memory.notices import Notices
from ..tasks import Task
from ..view import View
from .copies import assign
from .devices import DEVICES
from .exports import Exports
from .imports import Imports
from .threads import LOG, in_background, on_gpu_thread

_PATTERN = 64
_PROOF_SECONDS = 10.0  # The peer may have to start CUDA first.
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 300.0  # In seconds, before a proof that failed is repeated.
_MAX_ANSWERING = 64
_SAME_PROCESS = "it is the same process, and CUDA cannot open its own handles"


class _Process:
    def __init__(self) -> None:
        self.token = token_bytes(16)  # Process ids repeat across namespaces.


_PROCESS = forks.in_child(_Process(), _Process.__init__)


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


@dataclass
class _Proof:
    """One attempt to have the peer read a pattern from one GPU."""

    device: int
    earlier_fault: str  # Empty for the first attempt.
    pause: float
    pattern: bytes = field(default_factory=lambda: token_bytes(_PATTERN))
    patient_until: float = field(default_factory=lambda: monotonic() + _PROOF_SECONDS)
    repeat_at: float = math.inf
    verdict: Task[str] = field(default_factory=Task)

    def conclude(self, fault: str, is_lasting: bool = False) -> None:
        if fault:
            self.repeat_at = monotonic() + (_LONGEST_PAUSE if is_lasting else self.pause)
        if fault and fault != self.earlier_fault:
            log = LOG.info if is_lasting else LOG.warning
            log("tensors on cuda:%d go through the host: %s", self.device, fault)
        self.verdict.set_result(fault)


class Ipc:
    """Each GPU is proved when it is first sent from, so a session without one never starts CUDA."""

    def __init__(self, notices: Notices) -> None:
        self.exports = Exports(notices)
        self.imports = Imports(notices)
        # Whether any tensor could arrive on a GPU. If not, the peer's test must not start CUDA.
        self.has_use_for_gpu: Callable[[], bool] = lambda: True
        self.proved: set[int] = set()
        self._notices = notices
        self._proofs: dict[int, _Proof] = {}  # The latest for each device.
        self._awaited: dict[int, _Proof] = {}  # By block.
        self._answering: list[None] = []
        self._lock = threading.Lock()

    def why_not(self, device: int, deadline: Deadline, is_patient: bool = False) -> str:
        """Why the peer cannot read this GPU's memory. Empty if it can.

        A call waits for the first proof only. While a later one runs, it goes through the host.
        """
        proof = self._proofs.get(device)
        if proof is None or monotonic() >= proof.repeat_at:
            proof = self._prove(device)
        verdict = proof.verdict
        if proof.earlier_fault and not (is_patient or verdict.done()):
            return proof.earlier_fault
        while not verdict.done():
            if (patience := proof.patient_until - monotonic()) <= 0:
                return self._overdue(proof)
            verdict.wait(min(deadline.check(), patience))
        if not (fault := verdict.result()):
            self.proved.add(device)
        return fault

    def _overdue(self, proof: _Proof) -> str:
        fault = f"the peer has not answered the test in {_PROOF_SECONDS:.0f} s"
        if proof.earlier_fault != fault:
            proof.earlier_fault = fault
            LOG.warning("tensors on cuda:%d go through the host: %s", proof.device, fault)
        return fault

    @on_gpu_thread
    def _prove(self, device: int) -> _Proof:
        with self._lock:
            last = self._proofs.get(device)
            if last is None:
                proof = _Proof(device, "", _FIRST_PAUSE)
            elif monotonic() >= last.repeat_at:
                proof = _Proof(device, last.verdict.result(), min(2 * last.pause, _LONGEST_PAUSE))
            else:
                return last  # Another thread has just begun it.
            self._proofs[device] = proof
        try:
            self._challenge(proof)
        except Exception as error:
            proof.conclude(f"this GPU's memory cannot be exported: {_describe(error)}")
        return proof

    def _challenge(self, proof: _Proof) -> None:
        test = pb.GpuTest(process=_PROCESS.token, pid_namespace=_pid_namespace())
        if (taken := self.exports.take(proof.device, _PATTERN, self)) is None:
            raise Error(self.exports.fault or "its pool is full, or the peer is not listening")
        test.block, block = taken
        try:
            pattern = View(np.frombuffer(proof.pattern, np.uint8), UINT8)
            assign(block.but(block.array[:_PATTERN], UINT8), pattern)
        except BaseException:
            self.exports.give_back(test.block)
            raise
        self._awaited[test.block] = proof
        self._notices.send(gpu=pb.GpuNotice(test=test))

    def _start_answer(self, test: pb.GpuTest) -> None:
        answer = pb.GpuAnswer(block=test.block)
        if test.process == _PROCESS.token:
            answer.refusal, answer.is_lasting = _SAME_PROCESS, True
        elif not (DEVICES.any_chosen or self.has_use_for_gpu()):
            answer.refusal, answer.is_lasting = "every method takes its tensors on the host", True
        elif len(self._answering) >= _MAX_ANSWERING:
            answer.refusal = "too many tests are running"
        else:
            self._answering.append(None)
            try:
                in_background(self._answer, test)
                return
            except Error as error:
                del self._answering[-1:]
                answer.refusal = str(error)
        self._notices.send(gpu=pb.GpuNotice(answer=answer))

    def _answer(self, test: pb.GpuTest) -> None:
        answer = pb.GpuAnswer(block=test.block)
        try:
            if DEVICES.why_none:
                raise UnsupportedError(DEVICES.why_none)
            pattern = View(np.zeros(_PATTERN, np.uint8), UINT8)
            self.imports.copy_out(test.block, [pattern])
            answer.pattern = pattern.array.tobytes()
        except Exception as error:
            answer.refusal = _describe(error)
            answer.is_lasting = isinstance(error, UnsupportedError)
            if type(error) is Error and test.pid_namespace != _pid_namespace():
                answer.refusal += " (it is in a separate PID namespace: share one)"
                answer.is_lasting = True
            if not self.imports.closing:  # Otherwise the peer has left, and nothing is wrong.
                LOG.info("cannot read a peer's GPU memory: %s", answer.refusal)
        finally:
            del self._answering[-1:]
            self._notices.send(gpu=pb.GpuNotice(answer=answer))

    def _stop_awaiting(self, block: int) -> _Proof | None:
        """Free the block of a proof. None if that has been done already."""
        if (proof := self._awaited.pop(block, None)) is not None:
            self.exports.give_back(block)
        return proof

    def _judge(self, answer: pb.GpuAnswer) -> None:
        if (proof := self._stop_awaiting(answer.block)) is not None:
            fault = printable(answer.refusal) or "it read back other bytes than were written"
            fault = "" if answer.pattern == proof.pattern else f"at the peer, {fault}"
            proof.conclude(fault, answer.is_lasting)

    def handle(self, notice: pb.GpuNotice) -> None:
        """Never waits for CUDA: this runs on the steward's thread."""
        match notice.WhichOneof("kind"):
            case "added":
                self.imports.add(notice.added)
            case "freed":
                self.exports.give_back(notice.freed)
            case "dropped":
                self.imports.drop(notice.dropped)
            case "closed":
                self.exports.closed_by_peer(notice.closed)
            case "test":
                self._start_answer(notice.test)
            case "answer":
                self._judge(notice.answer)

    def abandon_proofs(self) -> None:
        for block in list(self._awaited):
            if (proof := self._stop_awaiting(block)) is not None:
                proof.verdict.set_result("the connection has ended")

    def explain(self, deadline: Deadline) -> str:
        """Why no GPU that this process uses can take the lane. Empty if one can."""
        if reason := DEVICES.why_none:
            return reason
        for device in DEVICES.in_use() or [DEVICES.current()]:
            if not (reason := self.why_not(device, deadline, is_patient=True)):
                break
        return reason


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
