"""Send ResNet-50's weights to another process, then have it classify batches of images.

    pip install torch huggingface_hub safetensors pillow scikit-image
    python examples/resnet50.py [IMAGE ...]

The results are checked against the same model run in this process.
"""

import argparse
import multiprocessing
import time

import numpy as np
import tensorwire as tw
import torch
from torch.nn import functional as F

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def resnet(weights, images):
    """Logits for uint8 images shaped (batch, height, width, 3), from timm's ResNet weights."""

    def convolve(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return F.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))

    x = (images.permute(0, 3, 1, 2) / 255 - MEAN) / STD
    x = F.max_pool2d(convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted(key[:8] for key in weights if key.endswith(".conv1.weight")):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y = convolve(x, f"{block}.conv1", f"{block}.bn1").relu()
        y = convolve(y, f"{block}.conv2", f"{block}.bn2", stride).relu()
        if block.endswith(".0"):
            x = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + convolve(y, f"{block}.conv3", f"{block}.bn3")).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def serve(pipe):
    server = tw.Server("127.0.0.1:0")
    model = {}

    @server.method(framework="torch")
    def load(weights):
        model.update(weights)  # What a handler receives is its own to keep.
        return len(model)

    @server.method(framework="torch")
    def classify(images):
        return {"logits": resnet(model, images)}

    with server:
        pipe.send(server.address)
        pipe.poll(None)


def run(weights, batches):
    """The most likely ImageNet class of each image."""
    pipe, other_end = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(other_end,)).start()
    classes = []
    with pipe, tw.connect(pipe.recv(), framework="torch") as client:
        for attempt in ("first", "second", "third", "fourth"):
            start = time.perf_counter()
            count = client.call("load", {"weights": weights})
            milliseconds = 1000 * (time.perf_counter() - start)
            print(f"{count} tensors by {client.lane}, {attempt} time: {milliseconds:.1f} ms")
        for images in batches:
            logits = client.call("classify", {"images": images})["logits"]
            torch.testing.assert_close(logits, resnet(weights, torch.from_numpy(images)))
            classes += logits.argmax(1).tolist()
    return classes


def main():
    from huggingface_hub import hf_hub_download
    from PIL import Image, ImageOps
    from safetensors.torch import load_file
    from skimage import data

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="*", help="default: photographs from scikit-image")
    photos = {name: Image.open(name) for name in parser.parse_args().images} or {
        name: Image.fromarray(getattr(data, name)()) for name in ("cat", "coffee", "rocket")
    }
    crops = [ImageOps.fit(photo.convert("RGB"), (224, 224)) for photo in photos.values()]
    batches = [np.stack(crops[start : start + 8]) for start in range(0, len(crops), 8)]
    weights = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    for name, index in zip(photos, run(weights, batches), strict=True):
        print(f"{name}: ImageNet class {index}")


if __name__ == "__main__":
    main()
