"""What no fake can show: the real frameworks and their allocators."""

import pytest

from ..harness import run_script
from . import rig

pytestmark = pytest.mark.skipif(not rig.REAL, reason="it needs a real GPU: run make test-gpu")

TORCH = """
    import torch
    client = tw.connect(sys.argv[1], lane=sys.argv[2], framework="torch")
    for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64):
        source = torch.arange(1 << 20, device="cuda").remainder(7).to(dtype).reshape(1024, -1)
        sent = torch.zeros(1024, 1024, device="cuda").to(dtype)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            sent.copy_(source)
            back = client.call("echo_handle", {"value": sent.T})
        assert back.is_cuda and back.dtype == dtype
        assert torch.equal(back.float(), source.T.float())
    z = torch.tensor([1 + 2j], device="cuda", requires_grad=True)
    print([t.item() for t in client.call("echo", {"value": [z.conj(), z.conj().imag]})])
"""


@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_torch_with_any_allocator(server, lane, allocator):
    env = {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    assert run_script(TORCH, server.address, lane, env=env) == "[(1-2j), -2.0]"


def test_torch_without_cupy(server, lane):
    script = '\n    sys.modules["cupy"] = None' + TORCH
    assert run_script(script, server.address, lane) == "[(1-2j), -2.0]"


def test_jax(server, lane):
    script = """
        import jax.numpy as jnp
        client = tw.connect(sys.argv[1], lane=sys.argv[2], framework="jax")
        sent = jnp.arange(1 << 20).astype(jnp.bfloat16) * 3
        back, host = client.call("echo_handle", {"value": [sent, np.ones(3, np.float32)]})
        print(back.device.platform, host.device.platform, bool((back == sent).all()))
    """
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert run_script(script, server.address, lane, env=env) == "gpu gpu True"


def test_managed_memory(server, lane):
    script = """
        import cupy
        cupy.cuda.set_allocator(cupy.cuda.malloc_managed)
        print(tw.connect(sys.argv[1], lane=sys.argv[2]).call("echo", {"value": cupy.arange(3)}))
    """
    assert run_script(script, server.address, lane) == "[0 1 2]"


def test_a_torch_model_is_loaded_beside_its_captured_graph(server, lane, key):
    script = """
        import torch
        from tests.gpu import rig
        from tests.harness import eventually
        rig.shorten_idle_period()
        client = tw.connect(sys.argv[1], lane=sys.argv[2], framework="torch")
        trained, model = (torch.nn.Linear(512, 512).cuda().requires_grad_(False) for _ in "ab")
        x, graph = torch.ones(4, 512, device="cuda"), torch.cuda.CUDAGraph()
        client.put(sys.argv[3], trained.state_dict())
        received = client.get(sys.argv[3])
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
            del received
            eventually(lambda: rig.holds_nothing(tw.memory_stats()))
        client.get(sys.argv[3], into=model)
        graph.replay()
        print(torch.allclose(y, trained(x), atol=1e-3))
    """
    assert run_script(script, server.address, lane, key) == "True"
