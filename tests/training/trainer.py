"""One rank of an FSDP2 job on the CPU. Rank 0 publishes the weights after every step."""

import functools
import os
import sys

import tensorwire as tw
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from .common import KEY, Member, logits_of, make_model


def shard(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def gather(model, units, step):
    """The full weights, by turns as copies and as the parameters that FSDP itself computes with.

    FSDP frees the second kind by resizing their storage, which sending must leave possible.
    """
    if step % 2:
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    for unit in units:
        unit.unshard()
    return dict(model.named_parameters(remove_duplicate=False))


def publish(client, weights, step):
    try:
        client.put(KEY, weights, version=step)
    except tw.InvalidArgumentError as error:
        # A put that was interrupted after its last byte has taken this number already.
        if "would not rise" not in str(error):
            raise
    assert client.inspect(KEY)["version"] == step


def train(rank, ranks):
    member = Member(seed=rank)
    dist.init_process_group("gloo", f"file://{member.folder}/group", rank=rank, world_size=ranks)
    model = make_model(member.model_name, seed=0)
    units = shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    torch.manual_seed(rank)
    sys.stdin.readline()  # The worker is watching.
    for step in range(1, member.steps + 1):
        tokens = torch.randint(model.config.vocab_size, (2, 16))
        model.train()(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        logits = logits_of(model)
        weights = gather(model, units, step)
        if rank == 0:
            member.record_logits(step, logits)
            member.persist("put", functools.partial(publish, member.next_client(), weights, step))
            member.acknowledge(step)
        for unit in units:
            unit.reshard()
        if step % 2 == 0:
            assert not any(weight.untyped_storage().nbytes() for weight in weights.values())
    dist.destroy_process_group()
    if rank:
        # Its last collective has only just ended. A thread of gloo's may still be freeing those
        # tensors, and that aborts a process whose interpreter is shutting down.
        os._exit(0)
    member.report()


if __name__ == "__main__":
    train(*map(int, sys.argv[5:]))
