"""A mock of Triton's driver with two H100s. It records loads and launches of really compiled kernels."""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch


class Launch(NamedTuple):
    name: str
    device_index: int
    stream: str
    arguments: tuple[int, ...]


class MockDriver:
    def __init__(self):
        self.device_index, self.is_relaxed = 0, False
        self.compiled_names, self.loads, self.launches = [], [], []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 227 * 1024}, load_binary=self.load_binary
        )

    def load_binary(self, name, binary, shared_bytes, device_index):
        assert device_index == self.device_index and name.encode() in binary
        self.loads.append((name, device_index, "relaxed capture mode" if self.is_relaxed else ""))
        return "module", (name, device_index), 0, 0, 1024

    def get_current_stream(self, device_index):
        return f"stream of {device_index}"

    def get_current_target(self):
        return SimpleNamespace(backend="cuda", arch=90)

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, handle, packed, launch_metadata, enter_hook, exit_hook, *arguments):
            assert [type(argument) for argument in arguments] == [int] * len(source.signature)
            assert 0 < x < 2**31 and handle == (source.name, self.device_index)
            self.launches.append(Launch(source.name, self.device_index, stream, arguments))

        return launch

    @contextmanager
    def select_device(self, device):
        with patch.object(self, "device_index", device.index):
            yield

    @contextmanager
    def relax_capture_mode(self):
        with patch.object(self, "is_relaxed", True):
            yield


@contextmanager
def mock_gpus(runs_cpu_tensors=False):
    """Needs a process in which Triton does not interpret. Launchers allocate meta tensors or, with
    `runs_cpu_tensors`, models on the CPU take the GPU's code path and return uninitialized memory."""
    import triton

    from gcomp.jit import compile_pool, triton_runner

    driver, empty, run_job = MockDriver(), torch.empty, compile_pool.Worker.run_job

    def record_job(worker, job, *function_name):
        driver.compiled_names.append(job[0])
        return run_job(worker, job, *function_name)

    patches = [
        patch.object(triton.runtime.driver, "_active", driver),
        patch.object(compile_pool.Worker, "run_job", record_job),
        patch.object(triton_runner, "relax_capture_mode", driver.relax_capture_mode),
        patch("torch.cuda.device", driver.select_device),
        patch("gcomp.support.torch_internals.get_cuda_device_index", lambda: driver.device_index),
    ]
    if runs_cpu_tensors:
        variant = triton_runner.Variant(triton_runner.PACKAGE_TARGET, torch.device("cpu"))
        patches.append(patch.object(triton_runner, "get_variant", lambda *_: variant))
        patches.append(patch.dict(os.environ, GCOMP_BACKEND="triton"))
    else:
        patches.append(
            patch("torch.empty", lambda *shape, **options: empty(*shape, **options | {"device": "meta"}))
        )
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        stack.callback(triton_runner._create_variant.cache_clear)
        yield driver
