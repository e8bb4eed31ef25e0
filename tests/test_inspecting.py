import time
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
from pygments.token import Error
from typer.testing import CliRunner

import gcomp
from gcomp import notebook
from gcomp.cli import main as cli
from gcomp.cli.commands.dump import Stage
from gcomp.highlighting import GeqLexer
from gcomp.jit import launcher as dispatch
from gcomp.jit import llvm_runner
from gcomp.support import progress
from tests.specs import EXAMPLES, check_model, format_spec

LIFTING = format_spec("p4", "x: grid of trivial", "conv(x, regular, 3, padding=1, boundary=circular)")


@pytest.fixture
def run(tmp_path):
    def run(command, text, *options):
        (path := tmp_path / "<i>.geq").write_text(text, "utf-8")
        return CliRunner().invoke(cli.app, [command, str(path), *map(str, options)], catch_exceptions=False)

    return run


def test_explain_shows_the_rotated_filter_and_the_dense_cost(run):
    text = run("explain", LIFTING).stdout
    rotated = torch.arange(9).view(3, 3).rot90().flatten().tolist()
    assert " ".join(f"w{n}" for n in rotated) in text and f"(dense: {2 * 9 * 4})" in text


def test_explain_shows_exact_coefficients(run):
    text = run("explain", format_spec("O3", "a: 1o", "tensor_product(a, a, 1e)")).stdout
    assert " √(1/6) at [0,1,2] [1,2,0] [2,0,1]" in text


def test_the_page_escapes_the_spec_and_overwrites_only_its_own(run, tmp_path):
    page = tmp_path / "page.html"
    for _ in range(2):
        assert run("explain", f"# <script>\n{LIFTING}", "--html", page).exit_code == 0
    text = page.read_text("utf-8")
    assert "<svg" in text and "&lt;script&gt;" in text and "<script" not in text and "<i>" not in text
    page.write_text("mine")
    assert run("explain", LIFTING, "--html", page).exit_code == 1 and page.read_text() == "mine"


def test_verify_passes_a_sound_model_and_shows_what_an_inexact_layer_loses(run):
    assert "cyclic shifts" in (result := run("verify", LIFTING)).stdout and result.exit_code == 0
    result = run("verify", format_spec("p4", "x: grid of trivial", "pool(x, max, 3, 2, inexact=true)"))
    assert result.exit_code == 0 and "the other 3 elements of p4, through pool_1" in result.stdout


@pytest.mark.parametrize(
    ("damage", "subject"),
    [(lambda x: x + 1e-6 * torch.arange(x.shape[-1]), "p4"), (lambda x: 1.001 * x, "kernels")],
)
def test_verify_fails_on_damaged_kernels(run, monkeypatch, damage, subject):
    class Damaged:
        get_variant = llvm_runner.get_variant

        def prepare(*arguments):
            sound = llvm_runner.prepare(*arguments)
            return lambda tensors, sizes: [damage(x) for x in sound(tensors, sizes)]

    monkeypatch.setenv("GCOMP_BACKEND", "llvm")
    monkeypatch.setitem(dispatch._modules, "llvm", Damaged)
    result = run("verify", LIFTING, "--device", "cpu")
    assert result.exit_code == 1
    assert subject in next(line for line in result.stdout.splitlines() if "FAILED" in line)


def test_bench_times_inference_and_training(run):
    text = run("bench", LIFTING, "--seconds", 0, "--batch", 2, "--side", 5).stdout
    assert "x: [2, 1, 5, 5]" in text and "inference" in text and "training step" in text


@pytest.mark.parametrize("stage", get_args(Stage))
def test_each_stage_can_be_dumped(run, stage):
    assert "conv" in run("dump", LIFTING, stage).stdout


def test_assert_equivariant_tells_a_vector_from_a_pseudovector():
    arguments, types = torch.randn(2, 5, 3), {"group": "O3", "inputs": ["1o", "1o"]}
    assert gcomp.testing.assert_equivariant(torch.linalg.cross, *arguments, outputs=["1e"], **types) < 1e-5
    with pytest.raises(AssertionError, match="not equivariant"):
        gcomp.testing.assert_equivariant(torch.linalg.cross, *arguments, outputs=["1o"], **types)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (
            "group O3\nmodel M(x: 1o) {\na = relu(x)\nb = linear(x, 0e)\nc = a + b\nreturn c |> gait\n}",
            [3, 4, 6],
        ),
        ("group O3\nblock B(x) { return relu(x) }\nmodel M(x: 1o) { return B(x), B(x), y }", [2, 3]),
        ("group O3\nconst a = = 1\nconst b = 2\nconst c = 1 $\n", [2, 4]),
    ],
)
def test_one_run_reports_each_error_once_and_no_cascaded_error(text, lines):
    with pytest.raises(gcomp.SpecError) as caught:
        check_model(text)
    assert [diagnostic.location.line for diagnostic in caught.value.diagnostics] == lines


def test_the_lexer_knows_every_token_of_the_examples():
    text = "".join(path.read_text("utf-8") for path in EXAMPLES.glob("*.geq"))
    assert Error not in {kind for kind, _ in GeqLexer().get_tokens(text)}


def test_a_notebook_cell_defines_its_models():
    names, magics = {}, []
    shell = SimpleNamespace(push=names.update, register_magic_function=lambda f, _: magics.append(f))
    notebook.load_ipython_extension(shell)
    magics[0]("n=3", "group O3\nconst n = 1\nmodel M(x: 0e) { return linear(x, n * 0e) }")
    assert names["M"].outputs[0].width == 3


def test_slow_work_logs_progress(monkeypatch, caplog):
    monkeypatch.setattr(progress, "REPORT_DELAY_SECONDS", 0.001)
    with progress.report_progress("waiting"):
        for _ in range(3000):
            if caplog.records:
                break
            time.sleep(0.01)
    assert caplog.messages[0] == "gcomp: waiting..."
