"""Trains P4CNN in several processes to tell rings from crosses, with batch norm over all their images.

    torchrun --standalone --nproc-per-node 2 examples/train_distributed.py [--shard]

Each process takes its shard of every batch, so the result does not depend on how many there are.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gcomp

BATCH, SIDE = 16, 28


def draw_shapes():
    """Return noisy rings and crosses of many sizes, and their labels."""
    axis = torch.linspace(-1, 1, SIDE)
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    labels, size = torch.randint(2, (BATCH,)), 0.3 + 0.5 * torch.rand(BATCH, 1, 1)
    rings = (x.hypot(y) - size).abs() < 0.1
    crosses = (x.abs().minimum(y.abs()) < 0.1) & (x.hypot(y) < size)
    images = torch.where(labels[:, None, None] == 0, rings, crosses) + 0.2 * torch.randn(BATCH, SIDE, SIDE)
    return images[:, None], labels


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shard", action="store_true", help="use FSDP in place of DDP")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with: torchrun --standalone --nproc-per-node 2")

    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    rank, processes = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = gcomp.load(Path(__file__).with_name("p4cnn.geq")).P4CNN().to(device)
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model = fully_shard(model) if options.shard else DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(1, options.steps + 1):
        images, labels = (tensor[rank::processes].to(device) for tensor in draw_shapes())
        loss = F.cross_entropy(model(images), labels, reduction="sum") / BATCH
        optimizer.zero_grad()
        (loss * processes).backward()  # the processes' gradients are averaged
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        if rank == 0:
            print(f"step {step}: loss {total:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # FSDP keeps gloo's threads alive. One that frees a tensor while Python shuts down aborts the process.
    os._exit(0)
