"""Ctrl-C at random moments of the main thread's work, from a real timer signal."""

import contextlib
import signal
import sys


class Interrupts:
    """It raises only inside the library, because the soak's own records must stay whole."""

    def __init__(self):
        self._random = None  # Set while an interrupt is due.
        self._on_its_way = False
        signal.signal(signal.SIGALRM, self._on_signal)
        sys.unraisablehook = self._on_unraisable

    @contextlib.contextmanager
    def once(self, random, longest=5e-3):
        """One KeyboardInterrupt within about `longest` seconds, unless this block ends first."""
        self._random, self._on_its_way = random, False
        self._set_timer(longest)
        try:
            yield
        finally:
            self._random = None
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert not self._on_its_way, "a KeyboardInterrupt was swallowed"

    def _set_timer(self, longest):
        signal.setitimer(signal.ITIMER_REAL, longest / 100 ** self._random.random())

    def _on_signal(self, number, frame):
        if self._random is None:
            return
        if not _is_in_library(frame):
            self._set_timer(longest=2e-3)
        elif self._random.random() < 0.5:
            # Most signals find the thread waiting. A short delay from there reaches the code
            # that runs between two waits.
            self._set_timer(longest=3e-4)
        else:
            self._random, self._on_its_way = None, True
            raise KeyboardInterrupt

    def _on_unraisable(self, report):
        """Python itself drops an interrupt that lands in a finalizer."""
        if report.exc_type is KeyboardInterrupt:
            self._on_its_way = False
        else:
            sys.__unraisablehook__(report)


def _is_in_library(frame):
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("tensorwire"):
        frame = frame.f_back
    return frame is not None
