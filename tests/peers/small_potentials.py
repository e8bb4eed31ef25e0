"""The smallest potential of each host, behind one interface, and counters of gcomp's fast paths."""

import copy
import math
import warnings
from collections import Counter
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch
from ase.build import bulk
from ase.neighborlist import neighbor_list

import gcomp
from bench import hosts
from gcomp.interop import devices
from gcomp.interop.modules import convolution
from gcomp.interop.modules.knots import TableBuilder
from gcomp.runtime.extern_ops import pairs

CUTOFF, LAYER_COUNT, SPECIES = 4.5, 2, {"C": 6, "Si": 14}
# Repeats of a two-atom cell. They give enough edges for pairs and a CPU's tables, and for a GPU's tables.
CPU_REPEATS, DEVICE_REPEATS = (3, 3, 3), (6, 6, 6)


def build_crystal(repeats):
    crystal = bulk("SiC", "zincblende", 4.36).repeat(repeats)
    crystal.rattle(0.05, seed=1)
    return crystal


class AttributeDict(dict):
    """SevenNet reads `data.x` if it has modalities."""

    x = property(lambda self: self["x"])


class SevenNet:
    package = "sevenn"
    embedding_name, layer_name, radial_name = "edge_embedding", "1_convolution", "1_convolution.weight_nn"
    features_key = "edge_embedding"

    def build_model(self, dtype, **overrides):
        from sevenn._const import DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG
        from sevenn.model_build import build_E3_equivariant_model
        from sevenn.util import chemical_species_preprocess

        options = {
            "cutoff": CUTOFF,
            "channel": 4,
            "is_parity": False,
            "num_convolution_layer": LAYER_COUNT,
            "weight_nn_hidden_neurons": [8],
            "self_connection_type": "linear",
            "conv_denominator": 30.0,
            "shift": 0.0,
            "scale": 1.0,
            "train_shift_scale": False,
            "train_denominator": True,
        } | overrides
        config = DEFAULT_E3_EQUIVARIANT_MODEL_CONFIG | chemical_species_preprocess(list(SPECIES)) | options
        with hosts.use_default_dtype(dtype):
            model = build_E3_equivariant_model(copy.deepcopy(config)).to(dtype)
        model.set_is_batch_data(True)  # which `predict` changes
        if dtype != torch.float32:  # the host's one-hot features are always float32
            model.onehot_to_feature_x.linear.register_forward_pre_hook(cast_to_weight_dtype)
        return model

    def create_predictor(self, model, crystal, **entries):
        from sevenn.atom_graph_data import AtomGraphData
        from sevenn.train.dataload import unlabeled_atoms_to_graph

        graph = AtomGraphData.from_numpy_dict(unlabeled_atoms_to_graph(crystal, CUTOFF))
        data = convert_tensors(graph.to_dict(), model)

        def predict(model):
            model.set_is_batch_data(False)
            output = dict(model(AttributeDict(clone_tensors(data) | entries)))
            return output | {"energy": output["inferred_total_energy"], "forces": output["inferred_force"]}

        return predict


class NequIP:
    package = "nequip"
    embedding_name, layer_name = "model.func.factor", "model.func.layer1_convnet.conv"
    radial_name, features_key = f"{layer_name}.edge_mlp", "edge_embedding"

    def build_model(self, dtype):
        import e3nn
        from nequip.model import NequIPGNNModel
        from nequip.utils.global_state import set_global_state

        # NequIP changes these defaults for the whole process.
        with hosts.use_default_dtype(torch.float64), mock.patch.dict(e3nn._OPT_DEFAULTS):
            set_global_state()
            return NequIPGNNModel(
                seed=0,
                model_dtype=str(dtype).removeprefix("torch."),
                type_names=list(SPECIES),
                r_max=CUTOFF,
                num_layers=LAYER_COUNT,
                l_max=1,
                parity=False,
                num_features=4,
                radial_mlp_width=8,
                avg_num_neighbors=30.0,
                bessel_trainable=True,
                per_type_energy_shifts=0.0,
                per_type_energy_scales=1.0,
            )

    def create_predictor(self, model, crystal):
        from nequip.data import from_ase
        from nequip.data.transforms import ChemicalSpeciesToAtomTypeMapper, NeighborListTransform

        with hosts.use_default_dtype(torch.float64):
            data = ChemicalSpeciesToAtomTypeMapper(list(SPECIES), {name: name for name in SPECIES})(
                from_ase(crystal)
            )
            data = NeighborListTransform(CUTOFF)(data)

        def predict(model):
            output = model(clone_tensors(data))
            return output | {"energy": output["total_energy"]}

        return predict


class MACE:
    package = "mace"
    embedding_name, layer_name = "radial_embedding", "interactions.1"
    radial_name, features_key = f"{layer_name}.conv_tp_weights", "edge_feats"

    def build_model(self, dtype, **options):
        settings = {"r_max": CUTOFF, "num_bessel": 4, "max_ell": 1, "correlation": 2, "radial_MLP": [8]}
        with hosts.use_default_dtype(dtype):
            return hosts.create_mace(list(SPECIES.values()), "8x0e+8x1o", **settings | options)

    def create_predictor(self, model, crystal):
        (batch,) = hosts.create_mace_loader(model, [crystal], 1)
        data = convert_tensors(batch.to_dict(), model)

        def predict(model):
            inputs = clone_tensors(data)
            inputs["positions"].requires_grad_()  # which MACE does itself, unless it is compiled
            return model(inputs, training=model.training)

        return predict


HOSTS = {"sevennet": SevenNet(), "nequip": NequIP(), "mace": MACE()}


def cast_to_weight_dtype(module, args):
    return args[0].to(module.weight.dtype)


def convert_tensors(data, model):
    weight = next(model.parameters())
    tensors = {key: value.to(weight.device) for key, value in data.items() if torch.is_tensor(value)}
    return {
        key: value.to(weight.dtype) if value.is_floating_point() else value for key, value in tensors.items()
    }


def create_potential_arguments(atoms, elements, cutoff, dtype=torch.float64):
    """Species, edge vectors and the graph, from ASE's neighbour list."""
    receivers, senders, vectors = map(torch.tensor, neighbor_list("ijD", atoms, cutoff))
    species = torch.tensor([list(elements).index(symbol) for symbol in atoms.symbols])
    return species, vectors.to(dtype), gcomp.Graph(torch.stack([senders, receivers]), len(atoms))


def clone_tensors(data):
    return {key: value.detach().clone() for key, value in data.items()}


@cache
def _build_host_model(name, dtype):
    pytest.importorskip(HOSTS[name].package)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        # A copy, as all the others are: e3nn regenerates a module's constants when it copies the module.
        return copy.deepcopy(HOSTS[name].build_model(dtype).train())


@cache
def _build_accelerated_model(name, dtype, tabulate):
    return accelerate_quietly(copy.deepcopy(_build_host_model(name, dtype)), tabulate)


def accelerate_quietly(model, tabulate):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gcomp (left|makes no tables)")
        return gcomp.accelerate(model, tabulate=tabulate)


def create_host_model(name, dtype=torch.float64):
    """A new copy, in training mode."""
    return copy.deepcopy(_build_host_model(name, dtype))


def create_accelerated_model(name, dtype=torch.float64, tabulate=False):
    return copy.deepcopy(_build_accelerated_model(name, dtype, tabulate))


@cache
def get_predictor(name, dtype=torch.float64, repeats=CPU_REPEATS):
    """A function from a model to its output dictionary, which has the keys `energy` and `forces`."""
    return HOSTS[name].create_predictor(_build_host_model(name, dtype), build_crystal(repeats))


def find_features(name, value):
    """The edge features in a module's output or keyword arguments."""
    return value[HOSTS[name].features_key] if isinstance(value, dict) else value[0]


def compute_loss(output):
    return output["energy"].sum() + (output["forces"] - 0.1).square().sum()


def compute_gradients(loss, leaves, **options):
    """All of them in one vector."""
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True, **options)
    return torch.cat([gradient.flatten() for gradient in gradients])


@contextmanager
def use_one_thread():
    """The number of edges that pairs require grows with the number of threads."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def select_device_code():
    """Adapters treat CPU tensors as they treat a GPU's, and edges are not paired."""
    with (
        mock.patch.object(devices, "is_host_readable", lambda tensor: False),
        mock.patch.object(pairs, "MIN_EDGES_PER_THREAD", math.inf),
    ):
        yield


@contextmanager
def count_fast_paths():
    """Counts the programs that run on `pairs` and on `tables`, and the `sorts` of the edges."""
    counts = Counter()

    def patch_with_counter(owner, attribute, key):
        function = getattr(owner, attribute)

        def count_call(*args):
            if result := function(*args):
                counts[key] += 1
            return result

        return mock.patch.object(owner, attribute, count_call)

    with (
        patch_with_counter(pairs, "_find_pairs", "pairs"),
        patch_with_counter(TableBuilder, "build_tables", "tables"),
        patch_with_counter(convolution, "as_graph", "sorts"),
    ):
        yield counts
