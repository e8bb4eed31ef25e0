"""`mace_run_train` on gcomp's kernels, beside the same command without them."""

import logging
import runpy
import sys
from unittest import mock

import ase.io
import pytest
import torch

from bench import hosts
from gcomp.interop.potential import PotentialAdapter
from tests.peers.potentials import assert_within
from tests.specs import EXAMPLES

run_train = pytest.importorskip("mace.cli.run_train")

OPTIONS = """
--train_file data.extxyz --valid_file data.extxyz --E0s average --device cpu --default_dtype float64 --seed 0
--hidden_irreps 4x0e+4x1o --max_ell 1 --correlation 2 --r_max 4 --num_radial_basis 4 --radial_MLP [8,8]
--interaction_first RealAgnosticDensityInteractionBlock
--interaction RealAgnosticDensityResidualInteractionBlock
--distance_transform Agnesi --pair_repulsion --batch_size 3 --max_num_epochs 2 --ema --plot False --lora True
"""


def run_trainer(main, name):
    """Return the number of calls of the whole model's program."""
    spy = mock.patch.object(
        PotentialAdapter, "run_program", autospec=True, side_effect=PotentialAdapter.run_program
    )
    with (
        spy as run_program,
        mock.patch.object(sys, "argv", ["train", "--name", name, *OPTIONS.split()]),
        # The trainer changes these for the whole process.
        mock.patch.multiple(logging.root, handlers=[], level=logging.root.level),
        hosts.use_default_dtype(torch.float64),
    ):
        main()
    return run_program.call_count


def test_it_takes_the_same_steps_and_saves_files_that_need_no_gcomp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    structures = ase.io.read(EXAMPLES / "molecules.extxyz", "::20")[:6]
    for atoms in structures:
        atoms.info["REF_energy"], atoms.arrays["REF_forces"] = (
            atoms.get_potential_energy(),
            atoms.get_forces(),
        )
    ase.io.write("data.extxyz", structures)
    assert run_trainer(lambda: runpy.run_module("gcomp.interop.mace", run_name="__main__"), "ours") >= 8
    assert run_trainer(run_train.main, "host") == 0
    paths = [*tmp_path.glob("ours*.model"), *tmp_path.glob("checkpoints/ours*")]
    assert len(paths) == 4 and not any(b"gcomp." in path.read_bytes() for path in paths)
    ours, host = (torch.load(f"{name}.model", weights_only=False).state_dict() for name in ("ours", "host"))
    assert_within(*([x.double() for x in state.values()] for state in (ours, host)), 1e-7)
    ours, host = (torch.load(*tmp_path.glob(f"checkpoints/{name}*.pt"))["model"] for name in ("ours", "host"))
    assert ours.keys() == host.keys() and any(
        ours[key].any() for key in ours if "lora_B" in key and "mask" not in key
    )
