"""The programs in examples/, on inputs that need no download."""

from .harness import run_script
from .optional import require


def test_resnet_with_small_random_weights():
    require("torch")
    script = """
        import torch
        from examples.resnet50 import run

        torch.manual_seed(0)
        weights = {"fc.weight": torch.randn(10, 3), "fc.bias": torch.zeros(10)}
        layers = [("conv1", "bn1"), ("layer1.0.downsample.0", "layer1.0.downsample.1")]
        for conv, norm in layers + [(f"layer1.0.conv{n}", f"layer1.0.bn{n}") for n in (1, 2, 3)]:
            weights[f"{conv}.weight"] = torch.randn(3, 3, 3, 3)
            for name in ("running_mean", "running_var", "weight", "bias"):
                weights[f"{norm}.{name}"] = torch.rand(3) + 0.5
        images = torch.randint(256, (4, 224, 224, 3), dtype=torch.uint8).numpy()
        print(len(run(weights, [images, images[:1]])), "images")
    """
    lines = run_script(script).splitlines()
    assert lines[0].startswith("27 tensors by shm")
    assert lines[-1] == "5 images"


def run_example(name):
    return run_script(
        f"sys.exit(os.spawnl(os.P_WAIT, sys.executable, sys.executable, 'examples/{name}.py'))"
    ).splitlines()


def test_each_robot_has_its_own_state():
    assert run_example("robot_policy") == [
        "robot 1 by shm: action 123",
        "robot 2 by shm: action 223",
    ]


def test_the_pipeline_makes_one_trace():
    assert run_example("traced_pipeline") == [
        "[0.2 0.2]",
        "preprocess (client): 301056 bytes sent by shm",
        "  preprocess (server): 8 bytes sent by shm",
        "    score (client): 1204224 bytes sent by shm",
        "      score (server): 8 bytes sent by shm",
    ]


def test_workers_load_the_trainers_weights():
    require("torch")
    assert run_example("weights") == ["2 workers have version 5"]
