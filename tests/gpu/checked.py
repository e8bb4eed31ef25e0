"""Runs kernels against the reference. In the interpreter it also checks every memory access."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch

from gcomp.jit import reference_runner
from tests.oracles.compare import assert_close
from tests.schedule.random_maps import draw_arguments

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


class Sanitizer:
    """Fails on an access outside a kernel's buffers, and on an element that two programs write."""

    def __init__(self, builder, checks_races):
        self.checks_races = checks_races
        self.builder, self.load, self.store = builder, builder.create_masked_load, builder.create_masked_store

    def record_launch(self, *arguments):
        tensors = sorted(
            (a for a in arguments if torch.is_tensor(a) and a.numel()), key=torch.Tensor.data_ptr
        )
        self.starts = np.array([0] + [tensor.data_ptr() for tensor in tensors], np.uint64)
        self.stops = np.array([0] + [tensor.data_ptr() + tensor.nbytes for tensor in tensors], np.uint64)
        self.writers = {}

    def check_addresses(self, pointers, mask):
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        assert (used < self.stops[np.searchsorted(self.starts, used, "right") - 1]).all(), "out of bounds"
        return used

    def load_checked(self, pointers, mask, *rest):
        self.check_addresses(pointers, mask)
        return self.load(pointers, mask, *rest)

    def store_checked(self, pointers, value, mask, *rest):
        program, addresses = self.builder.grid_idx, self.check_addresses(pointers, mask)
        for address in addresses.tolist() if self.checks_races else ():
            assert self.writers.setdefault(address, program) == program, "two programs write one element"
        return self.store(pointers, value, mask, *rest)


@contextmanager
def sanitize(kernels, checks_races=True):
    """Fresh memory holds NaN, so an element that is never written is detected."""

    def allocate_poisoned(shape, **options):
        return torch.full(shape, torch.nan if options["dtype"].is_floating_point else -1, **options)

    with ExitStack() as stack:
        stack.enter_context(patch("torch.empty", allocate_poisoned))
        if DEVICE.type == "cpu":
            from triton.runtime.interpreter import interpreter_builder as builder

            sanitizer = Sanitizer(builder, checks_races)
            stack.enter_context(patch.object(builder, "create_masked_load", sanitizer.load_checked))
            stack.enter_context(patch.object(builder, "create_masked_store", sanitizer.store_checked))
            for function, _ in kernels:
                stack.enter_context(patch.object(function, "pre_run_hooks", [sanitizer.record_launch]))
        yield


def run_sanitized(operation, tensors, sizes, config=None, checks_races=True):
    from gcomp.jit import triton_runner, triton_source

    variant = triton_runner.get_variant(tensors[0].dtype, DEVICE)
    module = triton_source.load_triton_module(operation, variant.target, config)
    runner = triton_runner.create_runner(module, variant)
    with sanitize(module.kernels, checks_races):
        return runner(tensors, sizes)


def run_reference(operation, tensors, sizes):
    exact = [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]
    return reference_runner.prepare(operation, "", None)(exact, sizes)


def assert_matches_reference(operation, sizes, dtype=torch.float64, config=None, tensors=None):
    tensors = tensors or draw_arguments(operation, sizes, dtype, DEVICE)[:-1]
    pairs = zip(
        run_sanitized(operation, tensors, sizes, config),
        run_reference(operation, tensors, sizes),
        strict=True,
    )
    for index, (actual, expected) in enumerate(pairs):
        assert_close(actual, expected, f"{operation.name}, output {index}")
