"""Random sequences of what users do to a model. A scenario runs the same on any copy of that model."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch.nn.utils import parametrize, prune
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import gcomp

NODE_COUNT, PAIR_COUNT = 24, 1030
STEP_COUNT = 4
AUTOGRAD_ERRORS = ("modified by an inplace operation", "was refilled between")


class Squash(torch.nn.Module):
    def forward(self, weight):
        return 1.5 * weight.tanh()


def compute_loss(outputs):
    return sum((0.3 * output + 0.2).sin().mean() for output in pytree.tree_leaves(outputs))


def compute_gradients(loss, tensors, **options):
    return torch.autograd.grad(loss, tensors, materialize_grads=True, **options)


class Scenario:
    """`is_oracle` leaves out the writes between a forward pass and its backward pass. The model under test
    must then give the same gradients, or raise autograd's error."""

    def __init__(self, model, seed, is_oracle):
        self.model, self.is_oracle, self.dtype = model, is_oracle, torch.float64
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.thread_count = self.random.choice([1, 2])
        self.is_grid = "image" in getattr(model, "inputs", ())
        batch = torch.arange(NODE_COUNT) % 3
        self.graph = gcomp.Graph(self.draw_edge_index(), NODE_COUNT, batch=batch)
        self.history = []

    def draw_tensor(self, *shape):
        return torch.randn(shape, generator=self.generator, dtype=torch.float64).to(self.dtype)

    def draw_edge_index(self):
        one_direction = torch.randint(NODE_COUNT, (2, PAIR_COUNT), generator=self.generator)
        return torch.cat([one_direction, one_direction.flip(0)], 1)

    def draw_features(self):
        if self.is_grid:
            return [self.draw_tensor(2, 1, 6, 6)]
        vectors = self.draw_tensor(PAIR_COUNT, 3)
        return [self.draw_tensor(NODE_COUNT, 8), torch.cat([vectors, -vectors])]

    def draw_parameter(self):
        return self.random.choice(sorted(self.model.named_parameters(), key=lambda item: item[0]))

    def choose(self, options):
        name = self.random.choice(list(options))
        self.history.append(name)
        return options[name]

    def call_model(self, *features):
        return self.model(*features, *([] if self.is_grid else [self.graph]))

    def list_trained_weights(self):
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    # Changes between steps

    def toggle_freezing(self):
        for weight in self.model.parameters():
            weight.requires_grad_(self.random.random() < 0.6)

    def add_module_hooks(self):
        self.model.register_forward_pre_hook(lambda _, inputs: (inputs[0].sin(), *inputs[1:]))
        self.model.register_forward_hook(lambda _, inputs, outputs: pytree.tree_map(torch.sin, outputs))

    def add_weight_hook(self):
        if (weight := self.draw_parameter()[1]).requires_grad:
            weight.register_hook(lambda gradient: None if gradient is None else 0.5 * gradient)

    def edit_weight(self):
        weight = self.draw_parameter()[1]
        weight.data.add_(0.1 * self.draw_tensor(*weight.shape))

    def replace_weight(self):
        path, weight = self.draw_parameter()
        owner_path, _, name = path.rpartition(".")
        setattr(self.model.get_submodule(owner_path), name, torch.nn.Parameter(0.9 * weight.detach()))

    def reparametrize_weight(self, apply):
        owner_path, _, name = self.draw_parameter()[0].rpartition(".")
        if "orig" not in name:
            apply(self.model.get_submodule(owner_path), name)

    def change_dtype(self):
        self.dtype = torch.float32 if self.dtype == torch.float64 else torch.float64
        self.model.to(self.dtype)

    def change_model(self):
        changes = {
            "freeze": self.toggle_freezing,
            "module hooks": self.add_module_hooks,
            "weight hook": self.add_weight_hook,
            "edit weight": self.edit_weight,
            "replace weight": self.replace_weight,
            "parametrize": partial(
                self.reparametrize_weight,
                partial(parametrize.register_parametrization, parametrization=Squash()),
            ),
            "prune": partial(self.reparametrize_weight, partial(prune.l1_unstructured, amount=0.3)),
            "dtype": self.change_dtype,
            "train or eval": lambda: self.model.train(not self.model.training),
            "refill": lambda: self.graph.refill(self.draw_edge_index()),
        }
        self.choose(changes)()

    # Steps, each of which returns the tensors to compare

    def draw_inputs(self):
        """The leaves, and the tensors that the model gets, which may be edited or hooked."""
        features = self.draw_features()
        leaves = [x.requires_grad_() for x in features if x is features[-1] or self.random.random() < 0.5]
        inputs = [x.clone() for x in features]
        if self.random.random() < 0.5:
            leaves.append(torch.ones((), dtype=self.dtype, requires_grad=True))
            inputs[-1].mul_(leaves[-1])
        if self.random.random() < 0.5:
            inputs[-1].register_hook(lambda gradient: None if gradient is None else 2 * gradient)
        return leaves, inputs

    def draw_forward(self):
        def call_with_offloading(*inputs):
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
                return self.call_model(*inputs)

        forwards = {
            "plain": self.call_model,
            "plain call": self.call_model,
            "checkpoint": partial(checkpoint, self.call_model, use_reentrant=False),
            "offload": call_with_offloading,
        }
        return self.choose(forwards)

    def run_inference(self):
        with self.choose({"no_grad": torch.no_grad, "inference_mode": torch.inference_mode})():
            return self.call_model(*self.draw_features())

    def run_backward(self):
        leaves, inputs = self.draw_inputs()
        is_reentrant = self.random.random() < 0.3
        forward = (
            partial(checkpoint, self.call_model, use_reentrant=True) if is_reentrant else self.draw_forward()
        )
        outputs = forward(*inputs)
        # torch forbids it for a view that reentrant checkpointing returns.
        if self.random.random() < 0.5 and not is_reentrant:
            outputs[0].mul_(1.5)
        if self.random.random() < 0.3:
            compute_loss(outputs[0]).backward(retain_graph=True)
        compute_loss(outputs).backward()
        gradients = [
            torch.zeros_like(x) if x.grad is None else x.grad for x in (*leaves, *self.model.parameters())
        ]
        self.model.zero_grad()
        return outputs, gradients

    def run_second_order(self):
        leaves, inputs = self.draw_inputs()
        loss, tensors = compute_loss(self.draw_forward()(*inputs)), leaves + self.list_trained_weights()
        first = self.choose({"of inputs": leaves, "of all": tensors})
        if self.random.random() < 0.3:
            compute_gradients(loss, first, retain_graph=True)
        gradients = compute_gradients(loss, first, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        return gradients, compute_gradients(penalty + loss, tensors)

    def run_threads(self):
        def differentiate(leaves, inputs):
            gradients = compute_gradients(compute_loss(self.call_model(*inputs)), leaves, create_graph=True)
            return compute_gradients(sum(x.square().sum() for x in gradients), leaves + weights)

        # Running statistics and torch's pruning hooks write to the module, in torch's own layers too.
        if any(name.endswith("_orig") for name, _ in self.model.named_parameters()):
            return self.run_second_order()
        self.model.eval()
        weights, calls = self.list_trained_weights(), [self.draw_inputs() for _ in range(3)]
        with ThreadPoolExecutor(len(calls)) as executor:
            return list(executor.map(differentiate, *zip(*calls)))

    def run_with_late_write(self):
        leaves, inputs = self.draw_inputs()
        running_statistics = [x for name, x in self.model.named_buffers() if "running" in name]
        is_refill = self.random.random() < 0.5
        # torch's own checkpointing does not detect a write to a weight.
        forward = self.draw_forward() if is_refill else self.call_model
        edge_index, target = (
            self.draw_edge_index(),
            self.random.choice([*inputs, self.draw_parameter()[1], *running_statistics]),
        )
        create_graph, tensors = self.random.random() < 0.5, leaves + self.list_trained_weights()
        self.history.append(f"{is_refill=}, {create_graph=}")
        self.model.eval()
        loss = compute_loss(forward(*inputs))

        def write():
            self.graph.refill(edge_index) if is_refill else target.detach().mul_(0.5)

        if not self.is_oracle:
            write()
        try:
            return compute_gradients(loss, tensors, create_graph=create_graph)
        except RuntimeError as error:
            if self.is_oracle or not any(text in str(error) for text in AUTOGRAD_ERRORS):
                raise
            return None
        finally:
            if self.is_oracle:
                write()

    def run_steps(self):
        """Yields each step's tensors, or None if autograd refused it, and whether float32 took part."""
        steps = {
            "inference": self.run_inference,
            "backward": self.run_backward,
            "second order": self.run_second_order,
            "threads": self.run_threads,
            "late write": self.run_with_late_write,
        }
        has_used_float32 = False
        for _ in range(STEP_COUNT):
            for _ in range(self.random.randint(1, 3)):
                self.change_model()
                has_used_float32 |= self.dtype == torch.float32
            # Otherwise it depends on the saved tensors whether a recomputation updates running statistics.
            with set_checkpoint_early_stop(False):
                results = self.choose(steps)()
            if results is not None:
                results = [x.detach().clone() for x in pytree.tree_leaves((results, [*self.model.buffers()]))]
            yield results, has_used_float32
