"""Replicas, workers and Ray: python -m benchmarks.replicas [routing] [workers] [ray] [clients]"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from time import perf_counter, sleep, thread_time
from typing import Any

import numpy as np
import psutil
import tensorwire as tw

from .contenders import ray as ray_contender
from .isolation import isolate
from .report import Row, Table, describe_machine, to_markdown
from .usage import MIB, cpu_seconds, pss
from .values import checksum, touch
from .workloads import Weights, parse

_ROUNDS = 7
_CLIENTS = 1000
_SMALL = {"value": np.ones(1024, np.uint8)}
_SERVE = """
import sys
from tensorwire.server.supervisor import serve_workers
serve_workers("benchmarks.replicas:make_server", ":0", int(sys.argv[1]), on_ready=print)
"""


def make_server() -> tw.Server:
    server = tw.Server()
    server.method(lambda value: value, name="echo", concurrency=64)

    @server.method
    def compute() -> None:
        end = thread_time() + 0.005  # CPU time, so that sharing a core shows.
        while thread_time() < end:
            pass

    return server


@contextmanager
def _served(workers: int) -> Iterator[tuple[str, list[psutil.Process]]]:
    command = [sys.executable, "-u", "-c", _SERVE, str(workers)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), psutil.Process(process.pid).children()
        finally:
            process.terminate()


def _time(step: Callable[[], object], seconds: float) -> list[float]:
    durations, end = [], perf_counter() + seconds
    while (start := perf_counter()) < end:
        step()
        durations.append(perf_counter() - start)
    return durations


def _in_turns(steps: dict[str, Callable[[], object]], seconds: float) -> list[Row]:
    """The first round only warms them."""
    rounds = [[_time(step, seconds) for step in steps.values()] for _ in range(1 + _ROUNDS)]
    turns = zip(steps, zip(*rounds[1:], strict=True), strict=True)
    return [{"case": name} | _summary(np.concatenate(durations)) for name, durations in turns]


def _summary(durations: Any) -> Row:
    median, p99 = 1e6 * np.percentile(durations, [50, 99])
    return {"median_us": median, "mean_us": 1e6 * np.mean(durations), "p99_us": p99}


def routing() -> list[Row]:
    """A 1 KiB call on shm, from one thread."""
    with ExitStack() as stack:
        servers = [stack.enter_context(_served(1))[0] for _ in range(3)]
        cases = {
            "one address": servers[0],
            "one name": servers[0].replace("127.0.0.1", "localhost"),
            "three replicas": servers,
        }
        clients = {name: stack.enter_context(tw.connect(to)) for name, to in cases.items()}
        steps = {name: lambda c=client: c.call("echo", _SMALL) for name, client in clients.items()}
        return _in_turns(steps, 0.3)


def workers() -> list[Row]:
    """One client with four threads, and a handler that holds the GIL for 5 ms."""

    def rate(client: tw.Client) -> float:
        start = perf_counter()
        runs = [pool.submit(_time, lambda: client.call("compute"), 0.5) for _ in range(4)]
        return sum(len(run.result()) for run in runs) / (perf_counter() - start)

    with _served(1) as (one, _), _served(2) as (two, _), ThreadPoolExecutor(4) as pool:
        rows = []
        for lane in ("shm", "tcp", "grpc"):
            with tw.connect(one, lane=lane) as first, tw.connect(two, lane=lane) as second:
                rates = np.median([(rate(first), rate(second)) for _ in range(3)], axis=0)
            calls = {"calls/s_with_one": rates[0], "with_two": rates[1]}
            rows.append({"lane": lane} | calls | {"gain": rates[1] / rates[0]})
        return rows


@contextmanager
def ray_cluster() -> Iterator[None]:
    """A local Ray, started as the contender's is. Only in a namespace with nothing but loopback."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        try:
            with ray_contender.connect("", parse("8B")):
                yield
        finally:
            del os.environ["TMPDIR"]
            tempfile.tempdir = None


def ray() -> list[Row]:
    """ResNet-50 as torch tensors, from one actor to another, which reads a byte of every page."""
    weights = Weights("torch")
    with ray_cluster():
        import ray

        tw.ray.register_transport()

        @ray.remote(num_cpus=0)
        class Actor:
            def load(self, weights: Weights) -> int:
                import_module("torch")  # Waits for Ray, which imports it on another thread.
                [self.value] = weights.values()
                return checksum(self.value)

            def own(self) -> Any:
                return self.value

            @ray.method(tensor_transport="tensorwire")
            def ours(self) -> Any:
                return self.value

            def take(self, value: Any, read: Callable[[Any], Any]) -> Any:
                return read(value)

        def hand_over(method: str, zero_copy: str) -> Callable[[], object]:
            """Each case has its own actors: a transport changes how its type is pickled."""
            settings = {"env_vars": {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": zero_copy}}
            sender, receiver = (Actor.options(runtime_env=settings).remote() for _ in range(2))

            def step(read: Callable[[Any], Any] = touch) -> Any:
                return ray.get(receiver.take.remote(getattr(sender, method).remote(), read))

            if ray.get(sender.load.remote(weights)) != step(checksum):
                raise RuntimeError("the weights arrived changed")
            return step

        steps = {
            "tensorwire": hand_over("ours", "0"),
            "Ray": hand_over("own", "0"),
            "Ray, zero-copy (read-only)": hand_over("own", "1"),
        }
        rows = _in_turns(steps, 0.8)
    return [row | {"over_ours": row["median_us"] / rows[0]["median_us"]} for row in rows]


def clients() -> list[Row]:
    """One server with 1,000 clients, which take turns at a 1 KiB call, four at a time."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return [_crowd(lane) for lane in ("shm", "tcp", "grpc")]


def _crowd(lane: str) -> Row:
    def held() -> Any:
        sleep(2.5)  # Until spare threads have ended.
        return np.array([pss([server]) / MIB * 1024, server.num_threads(), server.num_fds()])

    def call(client: tw.Client) -> float:
        start = perf_counter()
        client.call("echo", _SMALL)
        return perf_counter() - start

    with _served(1) as (address, [server]), ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        call(stack.enter_context(tw.connect(address, lane=lane)))
        before = held()
        crowd = [stack.enter_context(tw.connect(address, lane=lane)) for _ in range(_CLIENTS)]
        durations = list(pool.map(call, crowd * 6))[_CLIENTS:]
        each = (held() - before) / _CLIENTS
        cpu = cpu_seconds([server])[server.pid]
        sleep(1)
        idle = cpu_seconds([server])[server.pid] - cpu
    costs = dict(zip(("KiB_each", "threads_each", "descriptors_each"), each, strict=True))
    return {"lane": lane} | costs | _summary(durations) | {"idle_CPU_%": 100 * idle}


def main() -> None:
    measurements = {measure.__name__: measure for measure in (routing, workers, ray, clients)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help="the default is all")
    names = parser.parse_args().names or list(measurements)
    if unknown := set(names) - measurements.keys():
        parser.error(f"there is no measurement {min(unknown)!r}")
    if "ray" in names:
        Weights("torch")  # Downloads them, while there is still a network.
    isolate()
    print(describe_machine(), end="\n\n")
    for name in names:
        print(to_markdown(Table(name, measurements[name].__doc__ or name, measurements[name]())))


if __name__ == "__main__":
    main()
