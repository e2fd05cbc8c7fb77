"""Time tensorwire beside other ways to move tensors between two processes.

An exchange is one call. The caller sends an array of N random bytes. The handler
reads a byte of every page and returns a different, existing array of N bytes.
The caller reads a byte of every page of that. Weights go one way only.

Contenders take turns, each warmed until steady while the others are suspended.
Compare only figures from one run. Every suite but gpu needs a network namespace
that has only loopback, which takes Linux, `unshare` and `ip`. All contenders hold
their memory at once: at 256MiB, about 1 to 2.5 GiB each.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

from . import report, workloads
from .contenders import CONTENDERS, TRITON_VENV
from .isolation import isolate
from .objects import OBJECTS
from .suites import DEFAULT_SUITES, SUITES
from .timing import Plan

EXAMPLES = """
examples:
  pip install -r benchmarks/requirements.txt
  python -m benchmarks --json run.json --markdown run.md --plot run.png
  python -m benchmarks --quick --contenders tensorwire-shm pyzmq --sizes 1KiB
  python -m benchmarks --suites memory --contenders tensorwire-grpc --sizes 256MiB
"""


def parse_arguments() -> argparse.Namespace:
    suites = "".join(f"  {name:10}{suite.__doc__}\n" for name, suite in SUITES.items())
    names = [contender.name for contender in CONTENDERS]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{suites}{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "--suites",
        nargs="+",
        choices=SUITES,
        metavar="SUITE",
        help="default: all but gpu, or only speed when --sizes is given",
    )
    add(
        "--contenders",
        nargs="+",
        metavar="NAME",
        help=f"names, or their beginnings, in place of each suite's own: {', '.join(names)}",
    )
    add(
        "--sizes",
        nargs="+",
        type=workloads.parse,
        metavar="SIZE",
        help="in place of each suite's own: a size such as 588KiB, alone or followed by -torch, "
        "-jax, -cuda, -strided, -transposed or -varying; a dict of tensors such as 300x1MiB; "
        f"robot, resnet50, resnet50-torch, {', '.join(OBJECTS)}",
    )
    add("--quick", action="store_true", help="one short round: for tuning, not for reporting")
    add("--rounds", type=int, metavar="N", help="turns for each contender (default: 3)")
    add("--triton-venv", type=Path, metavar="DIR", help="a venv with nvidia-pytriton and NumPy 1")
    add("--json", type=Path, metavar="FILE", help="write every figure")
    add("--markdown", type=Path, metavar="FILE", help="write the summary tables")
    add("--plot", type=Path, metavar="FILE.png", help="plot speed; cliffs go to FILE-cliffs.png")
    arguments = parser.parse_args()
    for prefix in arguments.contenders or ():
        if not any(name.startswith(prefix) for name in names):
            parser.error(f"no contender is named {prefix}: choose from {', '.join(names)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for path in (arguments.json, arguments.markdown, arguments.plot):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write {path}: its folder does not exist")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    chosen = arguments.suites or (["speed"] if arguments.sizes else DEFAULT_SUITES)
    loads = {
        name: arguments.sizes or [workloads.parse(size) for size in SUITES[name].SIZES]
        for name in chosen
    }
    if set(chosen) != {"gpu"}:
        isolate()  # Only now: parsing a workload may download it.

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    if arguments.triton_venv:
        os.environ[TRITON_VENV] = str(arguments.triton_venv.absolute())
    plan = Plan(
        rounds=arguments.rounds or (1 if arguments.quick else 3),
        seconds=0.1 if arguments.quick else 0.2,
        quick=arguments.quick,
    )
    machine = report.describe_machine()
    tables: list[report.Table] = []
    for name, each in loads.items():
        prefixes = tuple(arguments.contenders or SUITES[name].CONTENDERS)
        contenders = [c for c in CONTENDERS if c.name.startswith(prefixes)]
        for table in SUITES[name].run(contenders, each, plan):
            if table.rows:
                tables.append(table)
                print(report.to_markdown(table), flush=True)

    if arguments.json:
        report.write_json(arguments.json, machine, tables)
    if arguments.markdown:
        report.write_markdown(arguments.markdown, machine, tables)
    if arguments.plot:
        from .plot import write_plots

        write_plots(arguments.plot, machine, tables)


if __name__ == "__main__":
    main()
