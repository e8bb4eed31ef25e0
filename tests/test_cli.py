import subprocess
import sys
import tomllib

import pytest
from typer.testing import CliRunner

from gcomp.cli.main import app
from gcomp.support import limits
from tests.specs import EXAMPLES


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_check_prints_types_size_and_symmetry():
    assert run_cli("check", EXAMPLES / "p4cnn.geq").stdout == (
        "P4CNN(image: grid[28, 28] of trivial) -> 10 * trivial\n"
        "  24,680 parameters\n"
        "  symmetry: invariant under p4 (4 elements)\n"
        "  translations: multiples of [2, 2], away from the border\n"
        "  widths: trivial = 1, regular = 4\n"
    )


def test_check_imports_neither_torch_nor_sympy():
    script = (
        "import sys; from gcomp.cli.main import app\n"
        "for path in sys.argv[1:]: app(['check', path], standalone_mode=False)\n"
        "assert not {'torch', 'sympy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *EXAMPLES.glob("*.geq")], check=True)


def test_build_honours_the_output_directory_and_overrides(tmp_path):
    spec = tmp_path / "net.geq"
    spec.write_text(
        "group p1\nconst n = 1\nconst k = 1\nmodel M(x: grid of trivial) { return conv(x, n * trivial, k) }"
    )
    result = run_cli("build", spec, "-o", tmp_path / "a" / "b", "--set", "n=5", "--set", "k=[3, 1]")
    assert "from net import M" in result.stdout
    assert "20 parameters" in (tmp_path / "a" / "b" / "net" / "__init__.py").read_text()


@pytest.mark.parametrize("command", ["check", "build"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, ": error: cannot read it: No such file"),
        ("directory", ": error: cannot read it: Is a directory"),
        (b"\x80\x04\x95", ": error: it is not UTF-8 text"),
        (b"\0\0", ":1:1: error: unexpected character U+0000"),
        (b"#" * (limits.FILE_BYTES + 1), ": error: a spec may hold at most"),
        (b"group O3\nmodel M(x: 1o) { return relu(x) }", ":2:25: error: `relu` would break"),
    ],
    ids=["missing", "directory", "binary", "nulls", "huge", "wrong"],
)
def test_an_error_goes_to_standard_error_with_status_one(tmp_path, command, content, message):
    path = tmp_path / "net.geq"
    if content:
        path.mkdir() if content == "directory" else path.write_bytes(content)
    result = run_cli(command, path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"{path}{message}")
    assert not (tmp_path / "net").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("neighbors", "gives no value"),
        ("neighbours=3", "did you mean `neighbors`"),
        ("neighbors=x", "cannot be set to 'x'"),
    ],
)
def test_an_invalid_override_is_reported(setting, message):
    result = run_cli("check", EXAMPLES / "nequip.geq", "--set", setting)
    assert result.exit_code == 1 and message in result.stderr


def test_a_warning_does_not_fail_the_check(tmp_path):
    (tmp_path / "net.geq").write_text("group O3\nmodel M(x: 0e) { return mlp(x, 2) }")
    result = run_cli("check", tmp_path / "net.geq")
    assert result.exit_code == 0 and ":2:25: warning: " in result.stderr


def test_version_is_that_of_the_project():
    project = tomllib.loads((EXAMPLES.parent / "pyproject.toml").read_text())["project"]
    result = run_cli("--version")
    assert (result.exit_code, result.stdout) == (0, f"gcomp {project['version']}\n")


@pytest.mark.parametrize("command", ["check", "build", "explain", "verify", "bench", "dump", "tune"])
def test_every_command_has_help(command):
    assert command in run_cli("--help").stdout and "--set" in run_cli(command, "--help").stdout
