"""python -m benchmarks.files: the command's `put`, `get` and `call` of large files, beside `cp`."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

from .usage import MIB, peak_pss

COMMAND = Path(sys.executable).with_name("tensorwire")
ROUNDS = 3


def timed(command: list) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def peak(command: list) -> int:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        return peak_pss([psutil.Process(process.pid)], process.wait)


def compare(folder: Path, address: str) -> None:
    source, out = folder / "in.safetensors", folder / "out.safetensors"
    block = np.random.default_rng(0).random(MIB, np.float32)
    safetensors.numpy.save_file({f"layer.{n}": block for n in range(256)}, source)
    np.save(array := folder / "in.npy", np.tile(block, 256))
    echo = [COMMAND, "call", address, "tensorwire.echo", f"payload={array}"]
    commands = {
        "cp": ["cp", source, out],
        "put": [COMMAND, "put", address, "model", source],
        "get": [COMMAND, "get", address, "model", "-o", out],
        "call": [*echo, "-o", out],
        "imports": [sys.executable, "-c", "import grpc, numpy, google.protobuf.wrappers_pb2"],
        "start-up": [COMMAND, "ls", address],
        "rm": [COMMAND, "rm", address, "model"],  # So that every put is into new memory.
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, command in commands.items():
            times[name].append(timed(command))
            out.unlink(missing_ok=True)
    seconds = {name: statistics.median(values) for name, values in times.items()}
    print(f"cp {seconds['cp']:.2f} s, start-up {seconds['start-up']:.2f} s")
    print(f"a script that only imports grpc, protobuf and numpy {seconds['imports']:.2f} s")
    for name in ("put", "get", "call"):
        ratio = (seconds[name] - seconds["start-up"]) / seconds["cp"]
        print(
            f"{name} {seconds[name]:.2f} s: {ratio:.2f}x cp plus start-up, "
            f"peak {peak(commands[name]) // MIB} MiB with shared pages"
        )


def main() -> None:
    serve = [COMMAND, "serve", "--address", ":0", "--store", "3GiB"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            compare(Path(folder), server.stdout.readline().split()[-1])
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
