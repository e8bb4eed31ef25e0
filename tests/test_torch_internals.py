"""The contract of each private name of torch that gcomp uses, and that no other module uses one."""

import ast
import ctypes
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import gcomp
from gcomp.support import torch_internals as internals
from tests.specs import create_model, draw_normal


def list_private_names(path):
    """Among the imports from torch and their attributes. A subclass may use `Module`'s protected methods."""
    tree, roots, dotted_names = ast.parse(path.read_text("utf-8")), {"torch"}, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if name.split(".")[0] == "torch":
                    dotted_names.append(name)
                    roots.add(alias.asname or alias.name)
    attributes = (ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    dotted_names += [name for name in attributes if name.split(".")[0] in roots and "(" not in name]
    dotted_names = [name for name in dotted_names if not name.startswith("torch.nn.Module.")]
    return [n for n in dotted_names if any(p.startswith("_") and not p.endswith("__") for p in n.split("."))]


def list_private_attributes(path):
    """Those of a module or a tensor, read from any object but `self`."""
    private = {name for name in [*vars(torch.nn.Module()), "_version"] if name.startswith("_")}
    attributes = (
        node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.Attribute)
    )
    return [node.attr for node in attributes if node.attr in private and ast.unparse(node.value) != "self"]


def test_one_module_uses_private_names():
    root = Path(gcomp.__file__).parent
    paths = (path for path in root.rglob("*.py") if list_private_names(path) or list_private_attributes(path))
    users = {path.relative_to(root).as_posix() for path in paths}
    assert users == {"support/torch_internals.py"}


class PassThroughMode(internals.TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def observe_backward(observe, gradient_of=None):
    """Return what `observe(node)` gives inside the backward pass of a node with two inputs."""
    leaves, results = [torch.ones(2, requires_grad=True) for _ in range(2)], []
    product = leaves[0].sin() * leaves[1].cos()
    product.grad_fn.register_prehook(lambda _: results.append(observe(product.grad_fn)))
    torch.autograd.grad(product.sum(), leaves if gradient_of is None else leaves[gradient_of])
    return results[0]


@pytest.mark.parametrize(
    ("query", "create_context"),
    [
        (internals.requires_dispatcher, PassThroughMode),
        (internals.requires_dispatcher, lambda: torch.device("cpu")),
        (internals.requires_dispatcher, forward_ad.dual_level),
        (internals.is_in_torch_dispatch_mode, PassThroughMode),
        (internals.is_forward_ad_active, forward_ad.dual_level),
        (internals.has_saved_tensor_hooks, torch.autograd.graph.save_on_cpu),
        (internals.is_autocast_enabled, lambda: torch.autocast("cpu")),
        (internals.is_profiling, torch.autograd.profiler.profile),
        (lambda: not internals.is_plain_eager(), forward_ad.dual_level),
        (lambda: not internals.has_default_dispatch_keys(torch.ones(1)), lambda: torch.autocast("cpu")),
    ],
)
def test_a_query_is_true_only_inside_its_context(query, create_context):
    with create_context():
        assert query()
    assert not query()


def test_transforms_and_tracers_are_detected():
    observed = []

    def observe(x):
        states = internals.are_transforms_active(), internals.is_plain_eager(), internals.is_fake(x)
        observed.append(
            (*states, isinstance(x, internals.FakeTensor), internals.has_default_dispatch_keys(x))
        )
        return x + 1

    for transform in (lambda function: function, torch.vmap, lambda f: make_fx(f, tracing_mode="fake")):
        transform(observe)(torch.ones(2))
    expected = [(0, 1, 0, 0, 1), (1, 0, 0, 0, 0), (0, 0, 1, 1, 0)]
    assert observed == expected and issubclass(internals.FunctionalTensor, torch.Tensor)


def test_a_guard_accepts_other_rows_and_strides_and_nothing_else():
    x, y = torch.ones(4, 3), torch.ones(5)
    guard = internals.create_guard([x, y], [[None, 3], [5]])
    assert guard(torch.ones(3, 9).T, y)
    others = (
        torch.ones(4, 2),
        x.double(),
        x[0],
        x.clone().requires_grad_(),
        x.to("meta"),
        torch._neg_view(x),
        None,
    )
    assert not any(guard(other, y) for other in others)
    with torch.autocast("cpu"):
        assert not guard(x, y)
    tied = internals.create_guard([y, y], [[None], [5]])
    assert tied(y, y) and not tied(y, y.clone())


def test_excluded_keys_tell_inference_mode_apart():
    with torch.inference_mode():
        inside = internals.get_excluded_dispatch_keys()
    assert inside != internals.get_excluded_dispatch_keys()


def test_the_engine_says_which_nodes_it_will_run():
    def list_executed(node):
        return [internals.will_execute_node(producer) for producer, _ in node.next_functions]

    assert observe_backward(list_executed) == [True, True] and observe_backward(list_executed, 1) == [
        False,
        True,
    ]


def test_the_running_node_and_task_are_known():
    assert internals.get_current_node() is None and internals.get_graph_task_id() == -1
    assert observe_backward(lambda node: internals.get_current_node() is node)
    assert len({observe_backward(lambda _: internals.get_graph_task_id()) for _ in range(2)}) == 2
    number = internals.get_next_sequence_number()
    assert internals.get_sequence_number(torch.ones(1, requires_grad=True).sin().grad_fn) == number


def test_a_single_level_function_has_its_node_class_and_releases_its_tensors():
    class Square(internals.SingleLevelFunction):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @internals.skip_dynamo
        def backward(ctx, grad_output):
            (x,) = ctx.saved_tensors
            internals.release_saved_tensors(ctx)
            with pytest.raises(RuntimeError):
                _ = ctx.saved_tensors
            return 2 * x * grad_output

    x = torch.tensor(3.0, requires_grad=True)
    with internals.enable_single_level_functions():
        y = Square.apply(x)
    assert type(y.grad_fn) is internals.get_backward_class(Square) and torch.autograd.grad(y, x) == (6,)


def test_dispatch_can_skip_autograd_and_autocast():
    x = torch.ones(2, 2, requires_grad=True)
    with internals.dispatch_below_autograd(torch.DispatchKeySet(torch.DispatchKey.CPU)) as keys:
        assert keys is None and not x.sin().requires_grad
    with torch.autocast("cpu"), internals.exclude_dispatch_key(torch.DispatchKey.AutocastCPU):
        assert (x @ x).dtype == torch.float32


def test_forward_differentiation_can_be_switched_on_again():
    with forward_ad.dual_level(), forward_ad._set_fwd_grad_enabled(False), internals.enable_forward_ad():
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        assert forward_ad.unpack_dual(2 * dual).tangent == 2


def test_dynamo_calls_a_marked_method_and_sees_the_attribute_that_it_sets():
    class Lazy:
        @internals.run_while_tracing
        def prepare(self):
            self.factor = eval("2")

    lazy = Lazy()
    compiled = torch.compile(lambda x: lazy.prepare() or x * lazy.factor, backend="eager", fullgraph=True)
    assert compiled(torch.ones(1)) == 2


def test_tensor_functions_match_their_public_equivalents():
    image, weight = torch.randn(1, 1, 4, 4, requires_grad=True), torch.randn(1, 1, 2, 2)
    options = [1, 1], [0, 0], [1, 1], False, [0, 0], 1, False, True, True, False
    torch.testing.assert_close(internals.convolve(image, weight, None, *options), torch.conv2d(image, weight))
    indices = internals.get_max_pool_indices(torch.nn.functional.max_pool2d(image, 2).grad_fn)
    assert torch.equal(indices, torch.nn.functional.max_pool2d(image, 2, return_indices=True)[1])
    empty = internals.empty_cpu((2, 3), (3, 1), torch.int64)
    assert (empty.shape, empty.dtype, empty.data_ptr() % 64) == ((2, 3), torch.int64, 0)
    assert internals.pytree.tree_leaves({"a": [weight]}) == [weight]
    assert isinstance(torch.nn.BatchNorm2d(1), internals.BatchNormBase)


@pytest.mark.parametrize("assertion", [internals.assert_async, internals.trace_assertion])
def test_an_assertion_raises_its_message(assertion):
    assertion(torch.tensor(True), "unused")
    with pytest.raises((AssertionError, RuntimeError), match="the message"):
        assertion(torch.tensor(False), "the message")


def test_a_recorded_function_appears_in_the_profile():
    with torch.profiler.profile() as profile, internals.record_function("gcomp::example"):
        pass
    assert "gcomp::example" in {event.name for event in profile.events()}


def test_the_tf32_setting_is_read(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    for precision in ("tf32", "ieee"):
        matmul.fp32_precision = precision
        assert internals.uses_tf32() == (precision == "tf32")


@pytest.mark.parametrize("benchmark", [False, True])
def test_the_benchmark_getter_reads_cudnns_flag(benchmark):
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
        assert internals.get_cudnn_benchmark() == benchmark


@pytest.mark.gpu
def test_spinning_keeps_the_stream_busy_without_blocking_the_host():
    internals.spin_gpu(1)
    internals.spin_gpu(500_000_000)
    assert not torch.cuda.current_stream().query()


def test_the_extension_library_exposes_what_torch_links():
    assert isinstance(internals.load_extension_library().malloc, ctypes._CFuncPtr)


@pytest.mark.gpu
def test_the_device_index_is_the_current_one():
    torch.cuda.init()
    assert internals.get_cuda_device_index() == torch.cuda.current_device()


def test_a_module_keeps_its_state_in_three_dictionaries():
    norm = torch.nn.BatchNorm1d(2, affine=False)
    assert internals.get_children(torch.nn.Sequential(norm, norm)) == {"0": norm, "1": norm}
    assert internals.get_parameters(norm) == {"weight": None, "bias": None}
    assert internals.get_buffers(norm)["running_var"] is norm.running_var


def test_module_attributes_are_found_as_by_getattr():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    for name in ("weight", "running_var", "momentum"):
        assert internals.get_module_attribute(model, ["0", name]) is getattr(model[0], name)


def test_a_module_keeps_its_hooks_in_dictionaries_that_can_be_edited():
    module = torch.nn.Identity()
    handle = module.register_forward_hook(lambda module, arguments, result: None)
    internals.get_forward_pre_hooks(module)[-1] = lambda module, arguments: 2
    assert module(1) == 2 and list(internals.get_forward_hooks(module)) == [handle.id]
    handle = module.register_load_state_dict_post_hook(print)
    assert internals.get_load_hooks(module) == {handle.id: print}


def test_export_can_keep_a_size_of_one_symbolic():
    with internals.disable_size_specialization():
        shapes = ({0: torch.export.Dim.DYNAMIC},)
        exported = torch.export.export(torch.nn.Tanh(), (torch.ones(1),), dynamic_shapes=shapes)
    assert exported.module()(torch.ones(3)).shape == (3,)


def test_a_flop_formula_reaches_a_counter_that_was_created_earlier():
    counter, model = FlopCounterMode(display=False), create_model("O3", "x: 3x0e", "linear(x, 2x0e)")
    with counter:
        model(draw_normal(5, 3))
    assert counter.get_total_flops() >= 2 * 5 * 3 * 2


@pytest.mark.parametrize("name", ["_TensorGuards", "_will_execute_node"])
def test_a_model_trains_without_a_name_that_serves_only_speed(monkeypatch, name):
    monkeypatch.setattr(internals, name, None)
    model = create_model("O3", "x: 2x0e", f"tanh({len(name)} * linear(x, 2x0e) / 20)")
    assert torch.autograd.gradgradcheck(model, draw_normal(3, 2).requires_grad_())


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_of_modules_are_detected(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert internals.has_module_hooks(module) and not internals.has_global_module_hooks()
        assert sum(len(vars(module)[name]) for name in internals.MODULE_HOOK_ATTRIBUTES) == 1
    with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(print):
        assert internals.has_global_module_hooks() and not internals.has_module_hooks(module)


def test_an_in_place_write_changes_the_version():
    x = torch.ones(2)
    version, requires_grad = internals.get_version_and_requires_grad(x)
    assert not requires_grad
    assert internals.get_version_and_requires_grad(x.neg_().requires_grad_()) == (version + 1, True)


def test_real_tensors_are_readable_without_modes_and_transforms():
    constant, values = torch.ones(2), []

    def read_constant(x):
        with internals.disable_modes_and_transforms():
            values.append((constant + 1).numpy().tolist())
        values.append(internals.is_functorch_wrapped(x))
        return x.sum()

    torch.func.grad(read_constant)(torch.ones(2))
    make_fx(read_constant, tracing_mode="fake")(torch.ones(2))
    assert values == [[2, 2], True, [2, 2], False]


def test_a_subclass_is_ignored_while_its_functions_are_disabled():
    x = torch.ones(2).as_subclass(type("Subclass", (torch.Tensor,), {}))
    with internals.disable_subclass_functions():
        assert type(x + 1) is torch.Tensor
    assert type(x + 1) is type(x)


def test_a_size_hint_adds_no_guard():
    def record_hint(x):
        size = x.shape[0]
        hints.extend([internals.get_size_hint(size), internals.get_size_hint(3), size.node.shape_env.guards])
        return x

    hints = []
    make_fx(record_hint, tracing_mode="symbolic")(torch.ones(7))
    assert hints == [7, 3, []]


def test_a_trace_has_core_operations_and_reports_its_guards():
    def run(x):
        assert x.shape[0] % 2 == 0
        return torch.stack([x, x]).softmax(0)

    placeholder, *nodes = internals.trace_to_core_aten(run, [torch.ones(4)], {}).graph.nodes
    names = {str(node.target) for node in nodes}
    assert "aten.exp.default" in names and not any("stack" in name or "softmax" in name for name in names)
    assert any("Mod" in str(guard) for guard in internals.get_size_guards(placeholder.meta["val"]))
