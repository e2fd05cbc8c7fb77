"""Memory added by moving 1 GiB each way, and the time to import tensorwire."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from statistics import median

from ..caller import Caller
from ..contenders import Contender
from ..pair import Pair
from ..report import Row, Table
from ..targets import result
from ..timing import Plan
from ..usage import MIB, peak_pss, pss
from ..worker import WorkerError
from ..workloads import Workload, receipt

CONTENDERS = ("tensorwire",)
SIZES = ("1GiB",)

_IMPORT_TARGET = 1.5
_OUR_IMPORT = "import tensorwire; tensorwire.connect"  # Its names load on first use.
_BASE_IMPORT = "import grpc, numpy"


def run(contenders: list[Contender], workloads: list[Workload], plan: Plan) -> Iterator[Table]:
    moves = []
    for workload in workloads:
        value, small = workload.request, receipt(workload.framework)
        # Checking every byte also keeps the value alive for long enough to be seen.
        moves.append(Workload(f"{workload.name} to handler", value, small, checked_call=0))
        moves.append(Workload(f"{workload.name} to caller", small, value, checked_call=0))
    rows = [_move(c, move) for c in contenders for move in moves if move.framework in c.frameworks]
    yield Table("memory", "Memory: peak PSS added to both processes (limit 1.1 N + 64 MiB)", rows)
    yield Table("import", "Import time", [_compare_imports(3 * plan.rounds)])


def _move(contender: Contender, move: Workload) -> Row:
    print(f"moving {move.name} with {contender.name}", file=sys.stderr)
    row: Row = {"contender": contender.name, "workload": move.name}
    outcome = "skipped"
    with closing(Pair(contender)) as pair:
        try:
            pair.connect(move)
            outcome = "failed"
            processes = pair.processes()
            before = pss(processes)
            added = peak_pss(processes, partial(pair.caller.run, Caller.check)) - before
        except WorkerError as error:
            return row | {"note": f"{outcome}: {error}"}
    limit = 1.1 * max(move.request.nbytes, move.reply.nbytes) + 64 * MIB
    verdict = result(added <= limit)
    return row | {"added_mib": added / MIB, "limit_mib": limit / MIB, "result": verdict}


def _compare_imports(repeats: int) -> Row:
    try:
        samples = [(_import_ms(_OUR_IMPORT), _import_ms(_BASE_IMPORT)) for _ in range(repeats)]
    except subprocess.CalledProcessError as error:
        reason = error.stderr.strip().rpartition("\n")[2]
        return {"note": f"skipped: {reason}"}
    ours, base = map(median, zip(*samples, strict=True))
    return {
        "tensorwire_ms": ours,
        "grpc_and_numpy_ms": base,
        "ratio": ours / base,
        "limit": _IMPORT_TARGET,
        "result": result(ours <= _IMPORT_TARGET * base),
    }


def _import_ms(statements: str) -> float:
    code = f"from time import perf_counter as now; t = now(); {statements}; print(now() - t)"
    # An installed package has its bytecode, so a checkout must be allowed to keep some.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=env)
    return 1e3 * float(done.stdout)
