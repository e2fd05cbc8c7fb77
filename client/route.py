"""What a call needs from whatever leads to its servers."""

from typing import Protocol

from ..transport.deadline import Deadline
from .lanes.lane import Lane


class Route(Protocol):
    attempts: int  # How often a call is tried that provably never reached a handler.
    has_spares: bool  # Another server could take a call that one refuses.

    @property
    def closed(self) -> bool: ...

    def lane(self, deadline: Deadline) -> Lane:
        """The lane for the next call, after connecting if there is none."""

    def ready_lane(self) -> Lane | None:
        """The same, if that takes no waiting."""
