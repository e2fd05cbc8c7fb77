"""Time an unchanged tritonclient against tensorwire, and against Triton's Python backend.

Both servers run the same handler. A third, `grpcio-floor`, ignores each request and
sends bytes that it has ready: no server on grpcio can be faster.
The method is that of `python -m benchmarks`.
"""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import report, workloads
from .contenders import PEERS, TRITON_VENV, Contender
from .isolation import isolate
from .timing import Plan, compare

TARGETS = {"1KiB": 1.0, "588KiB": 1.5, "16MiB": 1.5}  # Triton's median over ours.
TRITON = next(peer for peer in PEERS if peer.name == "triton-grpc")


class Ours(Contender):
    """Triton's client, with our server."""

    @contextmanager
    def serve(self, workload: workloads.Workload) -> Iterator[str]:
        import tensorwire as tw

        handler, spec = workloads.Handler(workload), ("uint8", [-1])
        server = tw.Server("127.0.0.1:0")

        @server.method(inputs={"request": spec}, outputs={"reply": spec})
        def exchange(request: Any) -> Any:
            return {"reply": handler(request)}

        with server:
            yield server.address


class Floor(Contender):
    """Triton's client, with a grpcio server that does no work."""

    @contextmanager
    def serve(self, workload: workloads.Workload) -> Iterator[str]:
        from tensorwire.server.grpc_port import GrpcPort
        from tensorwire.transport.address import Address
        from tensorwire.transport.inference_wire import SERVICE
        from tensorwire.transport.limits import default_max_memory
        from tritonclient.grpc.service_pb2 import ModelInferResponse, ModelReadyResponse

        [reply] = workload.reply.values()
        output = {"name": "reply", "datatype": "UINT8", "shape": reply.shape}
        ready = ModelReadyResponse(ready=True).SerializeToString()
        response = ModelInferResponse(outputs=[output], raw_output_contents=[reply.tobytes()])
        data = response.SerializeToString()
        port = GrpcPort(None, default_max_memory())
        port.add_to_core(f"/{SERVICE}/ModelReady", lambda *_: ready)
        port.add_to_core(f"/{SERVICE}/ModelInfer", lambda *_: data)
        address = port.bind(Address("127.0.0.1", 0), None)
        port.start()
        try:
            yield str(address)
        finally:
            port.stop()


def main() -> None:
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    add = parser.add_argument
    add(
        "--triton-venv",
        type=Path,
        default=Path(".venv-triton"),
        metavar="DIR",
        help="a venv with nvidia-pytriton and NumPy 1 (default: the one of `make tools`)",
    )
    add("--sizes", nargs="+", choices=TARGETS, default=list(TARGETS))
    add("--rounds", type=int, choices=range(1, 100), default=7, metavar="N", help="default: 7")
    arguments = parser.parse_args()
    if not arguments.triton_venv.is_dir():
        parser.error(f"there is no {arguments.triton_venv}: run `make tools`")
    isolate()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    os.environ[TRITON_VENV] = str(arguments.triton_venv.absolute())
    client = TRITON.module, TRITON.group, TRITON.options
    ours, floor = Ours("tensorwire", *client), Floor("grpcio-floor", *client)
    loads = [workloads.parse(size) for size in arguments.sizes]
    rows = compare([ours, TRITON, floor], loads, Plan(arguments.rounds, seconds=0.3))
    verdicts = []
    for size, times in report.medians(rows).items():
        if len(times) == 3:
            ratio, target = times[TRITON.name] / times[ours.name], TARGETS[size]
            result = "met" if ratio >= target else "missed"
            verdicts.append({"workload": size, "ratio": ratio, "target": target, "result": result})
    print(report.describe_machine(), end="\n\n")
    print(report.to_markdown(report.Table("figures", "tritonclient: every figure", rows)))
    if len(verdicts) < len(loads):
        sys.exit("a server failed: see the notes above")
    print(report.to_markdown(report.Table("targets", "Triton's median over ours", verdicts)))


if __name__ == "__main__":
    # Workers find these classes by the name of their module, which must not be __main__.
    from . import triton_clients

    triton_clients.main()
