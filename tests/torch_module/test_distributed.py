import os
import subprocess
import sys

import pytest
import torch

from tests.specs import EXAMPLES

ON_LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def torchrun(processes, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", *ON_LOOPBACK]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(
        [*launcher, *command], cwd=EXAMPLES.parent, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_ddp_and_fsdp_give_the_gradients_and_statistics_of_one_process():
    torchrun(2, "-m", "tests.torch_module.ranks")


@pytest.mark.slow
def test_the_example_trains_identically_in_one_process_and_in_two(monkeypatch):
    monkeypatch.setenv("GCOMP_BACKEND", "llvm")

    def losses(processes, *options):
        lines = torchrun(processes, EXAMPLES / "train_distributed.py", *options).splitlines()
        return torch.tensor([float(line.split()[-1]) for line in lines])

    alone = losses(1)
    assert alone[-1] < alone[0] / 10
    # Later steps differ by rounding, which ReLU and max pooling magnify.
    for options in ([], ["--shard"]):
        torch.testing.assert_close(losses(2, "--steps=2", *options), alone[:2], rtol=1e-5, atol=0)
