"""The hosts' own training commands on gcomp's kernels, beside the same commands without them."""

import runpy
import sys
from unittest import mock

import ase.io
import pytest
import torch

import gcomp
from bench.hosts import use_default_dtype
from gcomp.interop.modules.compiled import CompiledProgram
from tests.peers import potentials, test_allegro, test_nequip
from tests.peers.potentials import STRUCTURES
from tests.specs import EXAMPLES

yaml = pytest.importorskip("yaml")
pytest.importorskip("allegro")

ELEMENTS = ["H", "C", "N", "O"]
COMMON = {"type_names": ELEMENTS, "avg_num_neighbors": 6.0, "per_type_energy_shifts": -5.0}
NEQUIP = test_nequip.create_settings(num_layers=1, l_max=1, num_features=4, **COMMON)
MODELS = {
    "NequIP": {"_target_": "nequip.model.NequIPGNNModel", **NEQUIP},
    "Allegro": {"_target_": "allegro.model.AllegroModel", **test_allegro.create_settings(**COMMON)},
}
# The lines of docs/accelerate.md
MODIFIER = "{_target_: nequip.model.modify, modifiers: [{modifier: enable_gcomp}], model: '${model}'}"
CALLBACK = "{_target_: gcomp.nequip_extension.Accelerate}"


@pytest.fixture(autouse=True)
def data_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ase.io.write(path := tmp_path / "data.extxyz", ase.io.read(EXAMPLES / "molecules.extxyz", "::20")[:6])
    return str(path)


@pytest.fixture
def nequip_state(monkeypatch):
    # From Python 3.14 on, argparse rejects a help text of Hydra 1.3, so `nequip-train` does not start.
    monkeypatch.setattr("argparse.ArgumentParser._check_help", lambda *_: None, raising=False)
    yield from test_nequip.use_global_state()


def run_command(module_name, *arguments):
    """Return the number of program calls on more atoms than a self-check has."""
    spy = mock.patch.object(CompiledProgram, "run", autospec=True, side_effect=CompiledProgram.run)
    with spy as run_program, mock.patch.object(sys, "argv", [module_name, *map(str, arguments)]):
        runpy.run_module(module_name, run_name="__main__")
    return sum(call.args[2].num_nodes > 5 for call in run_program.call_args_list)


def train_with_nequip(name, data_path, model, builder="${model}", callbacks=()):
    """Return the number of program calls, and the model that the host loads from the checkpoint."""
    from nequip.model.saved_models import load_saved_model
    from omegaconf import OmegaConf

    loader = {"_target_": "torch.utils.data.DataLoader", "batch_size": 2}
    transforms = [
        {"_target_": "nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper", "model_type_names": ELEMENTS},
        {"_target_": "nequip.data.transforms.NeighborListTransform", "r_max": 4.0},
    ]
    checkpoint = {"_target_": "lightning.pytorch.callbacks.ModelCheckpoint", "dirpath": ".", "filename": name}
    config = {
        "run": ["train"],
        "model": model,
        "data": {
            "_target_": "nequip.data.datamodule.ASEDataModule",
            "seed": 0,
            "train_file_path": data_path,
            "val_file_path": data_path,
            "transforms": transforms,
            "train_dataloader": loader,
            "val_dataloader": loader,
        },
        "trainer": {
            "_target_": "lightning.Trainer",
            "accelerator": "cpu",
            "max_epochs": 1,
            "logger": False,
            "callbacks": [checkpoint, *callbacks],
        },
        "training_module": {
            "_target_": "nequip.train.EMALightningModule",
            "loss": {"_target_": "nequip.train.EnergyForceLoss"},
            "val_metrics": {"_target_": "nequip.train.EnergyForceMetrics"},
            "optimizer": {"_target_": "torch.optim.SGD", "lr": 1e-3},
            "model": builder,
        },
    }
    OmegaConf.save(config, f"{name}.yaml")
    OmegaConf.clear_resolver("training_data_stats")  # which each run registers
    directory = data_path.removesuffix("data.extxyz")
    call_count = run_command("nequip.scripts.train", "--config-dir", directory, "--config-name", name)
    return call_count, load_saved_model(f"{name}.ckpt")


def assert_plain_and_alike(ours, host, before):
    assert not gcomp.interop.report(ours).swapped
    potentials.assert_trained_alike(ours, host, before)


@pytest.mark.parametrize("name", MODELS)
def test_nequip_train_takes_the_same_steps_with_the_modifier(nequip_state, data_path, name):
    from hydra.utils import instantiate

    host_call_count, host = train_with_nequip("host", data_path, MODELS[name])
    call_count, ours = train_with_nequip("ours", data_path, MODELS[name], yaml.safe_load(MODIFIER))
    assert host_call_count == 0 and call_count >= 6
    assert_plain_and_alike(ours, host, instantiate(MODELS[name], _recursive_=False, _convert_="all"))


def test_a_packaged_model_is_accelerated_and_trains_with_the_callback(nequip_state, data_path):
    from nequip.model.saved_models import load_saved_model

    _, trained = train_with_nequip("first", data_path, MODELS["Allegro"], yaml.safe_load(MODIFIER))
    run_command("nequip.scripts.package", "build", "first.ckpt", "first.nequip.zip")
    packaged = gcomp.accelerate(load_saved_model("first.nequip.zip"))
    assert type(packaged).__module__.startswith("<torch_package")
    predict = test_nequip.create_prediction(STRUCTURES["molecule"])
    potentials.assert_agree(packaged, trained, predict, 1e-10)
    test_allegro.assert_one_program(packaged)
    assert gcomp.interop.convert_potential(packaged).elements == tuple(ELEMENTS)

    model = {"_target_": "nequip.model.ModelFromPackage", "package_path": "first.nequip.zip"}
    _, host = train_with_nequip("host", data_path, model)
    call_count, ours = train_with_nequip("ours", data_path, model, callbacks=[yaml.safe_load(CALLBACK)])
    assert call_count >= 6
    assert_plain_and_alike(ours, host, trained)


def test_nequip_compile_rejects_the_modifier(nequip_state):
    from nequip.model import modify
    from nequip.scripts import _workflow_utils

    with (
        mock.patch.object(_workflow_utils, "_WORKFLOW_STATE", "compile"),
        pytest.raises(RuntimeError, match="--modifiers"),
    ):
        modify(MODELS["NequIP"], [{"modifier": "enable_gcomp"}])


def test_sevenn_train_takes_the_same_steps(data_path, tmp_path, monkeypatch):
    from sevenn.scripts import train
    from sevenn.util import load_checkpoint

    monkeypatch.setattr(train, "build_E3_equivariant_model", train.build_E3_equivariant_model)
    model = {"chemical_species": "Auto", "cutoff": 4.0, "channel": 4, "lmax": 1, "num_convolution_layer": 2}
    training = {
        "epoch": 1,
        "per_epoch": 1,
        "optimizer": "sgd",
        "optim_param": {"lr": 0.01},
        "is_train_stress": False,
    }
    training |= {"scheduler": "exponentiallr", "scheduler_param": {"gamma": 0.9}, "device": "cpu"}
    config = {"model": model, "train": training, "data": {"batch_size": 2, "load_trainset_path": [data_path]}}
    (tmp_path / "input.yaml").write_text(yaml.safe_dump(config))
    call_counts = []
    with use_default_dtype(torch.float32):
        for name, command in (("host", "sevenn.main.sevenn"), ("ours", "gcomp.interop.sevenn")):
            call_counts.append(run_command(command, "train", "input.yaml", "--working_dir", name))
        names = "ours/checkpoint_1.pth", "host/checkpoint_1.pth", "host/checkpoint_0.pth"
        models = [load_checkpoint(name).build_model() for name in names]
    assert call_counts == [0, 3]
    assert_plain_and_alike(*models)
