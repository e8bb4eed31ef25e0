import copy

import pytest
import torch

from gcomp.export import to_onnx
from tests.export.cases import CASES, as_tuple, create_trained_model, draw_arguments
from tests.oracles.compare import assert_close
from tests.specs import EXAMPLES
from tests.test_docs import ROOT, find_code_blocks

onnxruntime = pytest.importorskip("onnxruntime")

QUICK = ("mixed types", "hexagon pools", "p432", "circular")


def assert_onnx_matches(module, sizes, path):
    example = [x.float() for x in draw_arguments(module, sizes[-1])]
    to_onnx(copy.deepcopy(module).float(), path, *example)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    for size in sizes:
        given = draw_arguments(module, size)
        results = session.run(None, {name: x.float().numpy() for name, x in zip(module.inputs, given)})
        for actual, expected in zip(results, as_tuple(module(*given)), strict=True):
            assert_close(torch.from_numpy(actual), expected)


def get_marks(name):
    return [] if name in QUICK else [pytest.mark.slow]


@pytest.mark.parametrize("name", [pytest.param(name, marks=get_marks(name)) for name in CASES])
def test_onnxruntime_matches_at_any_size(name, tmp_path):
    *spec, sizes = CASES[name]
    assert_onnx_matches(create_trained_model(*spec), sizes, tmp_path / "model.onnx")


def test_a_declared_grid_takes_any_batch(tmp_path):
    module = create_trained_model(
        "p4", "x: grid[4, 6] of vector", "x |> conv(regular, 4) |> global_pool(max)"
    )
    assert_onnx_matches(module, [(3, 6, 4), (1, 6, 4)], tmp_path / "model.onnx")


def test_a_size_that_breaks_the_symmetry_fails(tmp_path):
    module, path = create_trained_model(*CASES["stride"][:3]).float(), tmp_path / "model.onnx"
    to_onnx(module, path, *(x.float() for x in draw_arguments(module, (1, 9, 9))))
    session = onnxruntime.InferenceSession(path)

    def run_session(*sides):
        return session.run(None, {"x": draw_arguments(module, (1, *sides))[0].float().numpy()})

    run_session(7, 11)
    for sides in [(8, 9), (9, 8)]:
        with pytest.raises(Exception, match="out of data bounds"):
            run_session(*sides)


def test_invalid_examples_write_no_file(tmp_path):
    module, path = create_trained_model(*CASES["stride"][:3]), tmp_path / "model.onnx"
    with pytest.raises(TypeError, match="an example of each of x; got 0"):
        to_onnx(module, path)
    with pytest.raises(AssertionError, match="off centre"):
        to_onnx(module, path, *draw_arguments(module, (1, 8, 8)))
    with pytest.raises(ValueError, match="shrink to a side of one"):
        to_onnx(module, path, *draw_arguments(module, (1, 5, 1)))
    with pytest.raises(TypeError, match="built by gcomp"):
        to_onnx(torch.nn.Sequential(module), path)
    assert not path.exists()


@pytest.mark.slow
def test_the_python_in_the_export_page_runs(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(find_code_blocks(ROOT / "docs" / "export.md", "python")), names)
    x = torch.randn(3, 1, 8, 12)
    (result,) = onnxruntime.InferenceSession("unet.onnx").run(None, {"image": x.numpy()})
    assert_close(torch.from_numpy(result), names["model"].double().eval()(x.double()))
