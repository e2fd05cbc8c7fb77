"""A trainer publishes bfloat16 weights, and two workers load each newest version in place.

pip install torch
python examples/weights.py
"""

import multiprocessing

import tensorwire as tw
import torch

STEPS = 5


def make_model():
    layers = torch.nn.Linear(512, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512)
    return torch.nn.Sequential(*layers).to(torch.bfloat16)


def fingerprint(model):
    return sum(tensor.double().sum().item() for tensor in model.state_dict().values())


def worker(address):
    model = make_model()
    with tw.connect(address) as client:
        for change in client.watch("policy"):
            client.get("policy", into=model.state_dict())
            if change.version == STEPS:
                return fingerprint(model)


def main():
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with (
        tw.Server("127.0.0.1:0", store=tw.Store("1GiB")) as server,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        workers = pool.map_async(worker, [server.address] * 2)
        for step in range(1, STEPS + 1):
            batch = torch.randn(8, 512, dtype=torch.bfloat16)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
            server.store.put("policy", model.state_dict(), version=step)  # Or any client's put.
        same = workers.get().count(fingerprint(model))
    print(f"{same} workers have version {STEPS}")


if __name__ == "__main__":
    main()
