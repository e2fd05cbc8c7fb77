"""A suite is a module with a one-line docstring for --help, and three names.

- `CONTENDERS`: the beginnings of the names of its default contenders.
- `SIZES`: the names of its default workloads.
- `run(contenders, workloads, plan)`: yields tables.
"""

from . import cliffs, gpu, loans, memory, services, small, speed, store, surface

SUITES = {
    "speed": speed,
    "small": small,
    "cliffs": cliffs,
    "surface": surface,
    "memory": memory,
    "services": services,
    "loans": loans,
    "store": store,
    "gpu": gpu,
}
DEFAULT_SUITES = [name for name in SUITES if name != "gpu"]
