"""What each process of test_distributed.py runs. It compares its work with one process's on all the data."""

import copy
import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.oracles.compare import assert_close
from tests.stored.fixtures import (
    build_model,
    compute_loss,
    draw_arguments,
    flatten_all,
    is_real,
    map_floating,
)

# A model, and the sizes of each process's arguments
CASES = [
    ("points", [{}, {"edges": 0}]),
    ("attention", [{"rows": 0, "nodes": 0, "edges": 0}, {}]),
    ("convolutions", [{"rows": 3}, {"rows": 1}]),
    ("sets", [{"rows": 0}, {"rows": 4}]),
    ("products", [{"rows": 1}, {"rows": 1}]),
    ("sets", [{"rows": 0}, {"rows": 0}]),
]


def compute_objective(model, values, on_forces):
    values = map_floating(lambda x: x.detach().requires_grad_(), values)
    energy = compute_loss(model(*values))
    if not on_forces:
        return energy
    forces = torch.autograd.grad(energy, list(filter(is_real, values)), create_graph=True)
    return energy + flatten_all(forces).square().sum()


def gather_full_tensors(tensors):
    return flatten_all(
        [tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
    )


def compare_with_one_process(name, sizes, wrap, on_forces):
    alone = build_model(name).train()
    together = torch.nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    wrapped, optimizers = wrap(together), [torch.optim.SGD(m.parameters(), 1e-3) for m in (alone, together)]
    for _ in range(2):
        shards = [draw_arguments(alone, **size) for size in sizes]
        batches = shards if "g" in alone.inputs else [tuple(map(torch.cat, zip(*shards)))]
        (sum(compute_objective(alone, batch, on_forces) for batch in batches) / len(shards)).backward()
        compute_objective(wrapped, shards[dist.get_rank()], on_forces).backward()
        what = f"{name}, {sizes}, {wrap.__name__}, forces: {on_forces}"
        assert_close(
            *(gather_full_tensors(weight.grad for weight in m.parameters()) for m in (together, alone)), what
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_close(*(gather_full_tensors(m.state_dict().values()) for m in (together, alone)), what)


def check_unsynchronized_statistics():
    alone = build_model("sets").train()
    shards = [draw_arguments(alone) for _ in range(dist.get_world_size())]
    alone(*shards[dist.get_rank()])
    dist.all_reduce(total := alone.batch_norm_1.running_mean.clone())
    assert not torch.allclose(total / len(shards), alone.batch_norm_1.running_mean)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for case in CASES:
        compare_with_one_process(*case, DistributedDataParallel, on_forces=False)
        compare_with_one_process(*case, DistributedDataParallel, on_forces=True)
        compare_with_one_process(*case, fully_shard, on_forces=False)
    check_unsynchronized_statistics()
    dist.destroy_process_group()
    os._exit(0)  # as in examples/train_distributed.py
