"""Raising an exception at one bytecode after another, as a signal handler may."""

import os
import sys
from pathlib import Path

from tensorwire import transport

# Of the product. In an editable install the package's own folder is one of its siblings.
_ROOT = str(Path(transport.__file__).parent.parent)
_OURS = tuple(os.path.join(_ROOT, name, "") for name in ("client", "server", "transport"))


class Sweep:
    """Each run is interrupted at the first bytecode that no earlier run was interrupted at.

    A bytecode counts anew on each of its first `rounds` passes in a run, such as for a second
    tensor. With `ours_only`, code of other libraries is left alone.
    """

    def __init__(self, kind=KeyboardInterrupt, rounds=1, ours_only=False):
        self.kind, self._rounds, self._ours_only = kind, rounds, ours_only
        self.done = set()
        self.place = None

    def run(self, operation):
        """Whether it was interrupted. The exception must come out as it went in."""
        self.place, self._passes, self._error = None, {}, self.kind()
        try:
            sys.settrace(self._enter)
            # A generator has its own record of the exception being handled, which an interrupt
            # in the interpreter's own bookkeeping would otherwise leave set for this thread.
            list(operation() for _ in [0])  # noqa: C400
        except BaseException as error:
            if error is not self._error:
                error.add_note(f"after an interrupt at {self.place}")
                raise
            return True
        finally:
            sys.settrace(None)
            self._error = None
        assert self.place is None, f"the interrupt at {self.place} was swallowed"
        return False

    def _enter(self, frame, event, argument):
        if frame.f_code.co_filename.startswith(_OURS) or (
            not self._ours_only
            and frame.f_back.f_trace is not None
            and not frame.f_code.co_filename.startswith("<frozen importlib")
        ):
            frame.f_trace_opcodes, frame.f_trace_lines = True, False
            return self._step
        return None

    def _step(self, frame, event, argument):
        if event == "opcode" and self.place is None:
            point = id(frame.f_code), frame.f_lasti
            count = self._passes[point] = self._passes.get(point, 0) + 1
            if count <= self._rounds and (point, count) not in self.done:
                self.done.add((point, count))
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno} (+{frame.f_lasti})"
                raise self._error
        return self._step
