"""Records CUDA graph captures: real ones on a GPU, and a mock's on the CPU."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gcomp.atoms import replay

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class MockCudaGraph(TorchDispatchMode):
    """Records ops, and replays them on the same tensors with no Python in between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        self.calls.append((op, args, kwargs or {}, result := op(*args, **kwargs or {})))
        return result

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs))):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


def encode_one_hot(index, num_classes):
    return (index[..., None] == torch.arange(num_classes)).long()


def record_captures(device, monkeypatch):
    """Return the list to which each captured graph is appended."""
    graphs, capture = [], torch.cuda.graph

    @contextmanager
    def record_capture(graph, **options):
        graphs.append(graph)
        with graph if device == "cpu" else capture(graph, **options):
            yield

    monkeypatch.setattr(torch.cuda, "graph", record_capture)
    if device == "cpu":
        monkeypatch.setattr(replay, "_can_capture", lambda device: True)
        monkeypatch.setattr(torch.cuda, "CUDAGraph", MockCudaGraph)
        monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
        # `one_hot` reads its indices to check them, but only on the CPU.
        monkeypatch.setattr(torch.nn.functional, "one_hot", encode_one_hot)
    return graphs
