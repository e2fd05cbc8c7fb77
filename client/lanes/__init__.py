"""The client's end of each lane."""

from .grpc import GrpcLane
from .lane import Lane
from .shm import ShmLane
from .tcp import TcpLane

# In the order that "auto" tries them.
LANES: dict[str, type[Lane]] = {lane.name: lane for lane in (ShmLane, TcpLane, GrpcLane)}
