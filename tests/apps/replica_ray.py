"""Checks that need a real Ray. Each line of input names one, and gets one line in answer."""

import os
import signal
import sys
import traceback

import numpy as np
import pytest
import tensorwire as tw

from benchmarks.isolation import isolate
from benchmarks.replicas import ray_cluster

from ..harness import ROOT, eventually
from ..samples import samples_of
from . import replica


def replicas_are_placed_restarted_and_stopped(ray):
    def pids():
        seen.add(client.call("who")[0])
        return len(seen) == 2 and seen

    free, seen = ray.available_resources()["CPU"], set()
    app = "tests.apps.replica:make"
    with tw.ray.serve(app, 2, num_cpus=0.25, token="t") as addresses:
        eventually(lambda: ray.available_resources().get("CPU") == free - 0.5)
        client, before = tw.connect(addresses, token="t"), list(addresses)
        victim, spared = eventually(pids)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: not os.path.exists(f"/proc/{victim}"))
        eventually(lambda: client.call("who")[0] != spared, 60)
        assert (client.lane, addresses.refresh()) == ("shm", before)
    with pytest.raises(tw.UnavailableError):
        client.call("who")
    eventually(lambda: ray.available_resources().get("CPU") == free)


def a_bad_start_says_why_and_holds_nothing(ray):
    free = ray.available_resources()["CPU"]
    with pytest.raises(tw.InvalidArgumentError, match="a store belongs to one server"):
        tw.ray.serve(replica.with_store, 2, num_cpus=0.25)
    with pytest.raises(tw.RemoteError, match="ZeroDivisionError"):
        tw.ray.serve(lambda: 1 / 0)
    with pytest.raises(tw.DeadlineExceededError, match=r"they ask for.*absent"):
        tw.ray.serve(replica.make, resources={"absent": 1}, timeout=0.5)
    with pytest.raises(tw.InvalidArgumentError, match="cannot be sent to an actor"):
        tw.ray.serve(tw.Server())
    eventually(lambda: ray.available_resources().get("CPU") == free)


def tensors_cross_between_actors_on_our_lanes(ray):
    import torch

    def make():
        large = torch.arange(1 << 20, dtype=torch.float32).reshape(1024, -1)
        return {"large": large.T, "half": torch.ones(3, dtype=torch.bfloat16), "step": 7}

    def is_right(value):
        expected = make()
        return value["step"] == 7 and all(
            torch.equal(value[key], expected[key]) and value[key].dtype == expected[key].dtype
            for key in ("large", "half")
        )

    tw.ray.register_transport()
    tw.ray.register_transport()
    with pytest.raises(tw.InvalidArgumentError, match="registered already"):
        tw.ray.register_transport("numpy")

    @ray.remote(num_cpus=0)
    class Actor:
        @ray.method(tensor_transport="tensorwire")
        def give(self, tensors=True):
            return make() if tensors else np.ones(2)

        def take(self, value):
            address = value["large"].data_ptr()
            with open("/proc/self/maps") as maps:
                spans = [line.split()[0].split("-") for line in maps if "memfd:tensorwire" in line]
            right = is_right(value)
            value["large"].zero_()
            return right, any(int(low, 16) <= address < int(high, 16) for low, high in spans)

        def held(self):
            manager = ray.experimental.rdt.util.get_tensor_transport_manager("TENSORWIRE")
            return len(manager._objects)

    sender, receiver = Actor.remote(), Actor.remote()
    reference = sender.give.remote()
    assert ray.get(receiver.take.remote(reference)) == (True, True)
    assert is_right(ray.get(reference))
    assert ray.get(sender.held.remote()) == 1
    del reference
    eventually(lambda: ray.get(sender.held.remote()) == 0)
    assert ray.get(sender.give.remote(False)).tolist() == [1, 1]

    here = ray.experimental.rdt.util.get_tensor_transport_manager("TENSORWIRE")
    source, target = here.extract_tensor_transport_metadata("k", [torch.ones(2)]), torch.zeros(2)
    here.recv_multiple_tensors("k", source, None, [target])
    assert target.tolist() == [1, 1]
    source.only_on = "another node"
    with pytest.raises(tw.UnsupportedError, match="pass tls=, or insecure=True"):
        here.recv_multiple_tensors("k", source, None)

    orphan = sender.give.remote()
    ray.wait([orphan], fetch_local=False)
    pid = ray.get(sender.__ray_call__.remote(lambda _: os.getpid()))
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    with pytest.raises(ray.exceptions.RayError):
        ray.get(receiver.take.remote(orphan), timeout=30)
    assert ray.get(receiver.held.remote(), timeout=30) == 0  # The receiver lives on.


def the_manuals_samples_run(ray):
    program = "\n".join(sample.text for sample in samples_of(ROOT / "docs/ray.md") if sample.runs)
    exec(program, names := {"__name__": "__main__"})
    first, second = (ray.get(names[actor].weights.remote()) for actor in ("trainer", "worker"))
    assert first["weight"].equal(second["weight"])


if __name__ == "__main__":
    isolate()
    answers, sys.stdout = sys.stdout, sys.stderr
    with ray_cluster():
        while name := sys.stdin.readline().strip():
            try:
                outcome = globals()[name](sys.modules["ray"])
            except BaseException:
                outcome = traceback.format_exc()
            print(repr(outcome), file=answers, flush=True)
