import importlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import gcomp
from gcomp import compiler
from gcomp.jit import cache
from gcomp.package.importing import import_package
from gcomp.support.diagnostics import SpecError

SPEC = "group O3\nconst width = 2\nmodel M(x: 0e) { return linear(x, width * 0e) }\n"


@pytest.fixture(autouse=True)
def forget_imports():
    yield
    for name in ("net", "net.kernels"):
        sys.modules.pop(name, None)


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "net.geq").write_text(SPEC)
    return tmp_path / "net.geq"


def build(spec, **constants):
    return compiler.build(compiler.check(spec, constants))


def get_output_width(directory):
    sys.modules.pop(directory.name, None)
    return import_package(directory).M.outputs[0].width


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_rebuild_replaces_the_package_and_keeps_the_users_files(spec):
    directory = build(spec)
    (directory / "weights.pt").write_text("mine")
    assert get_output_width(directory) == 2
    assert get_output_width(build(spec, width=3)) == 3
    assert (directory / "weights.pt").read_text() == "mine"
    assert len(list(directory.glob("algebra-*.json"))) == 1
    assert sorted(path.name for path in spec.parent.iterdir()) == ["net", "net.geq"]


@pytest.mark.parametrize("path", ["net.py", "net", "net/notes.txt", "net/__init__.py"])
def test_what_gcomp_did_not_write_is_unchanged(spec, path):
    (spec.parent / path).parent.mkdir(exist_ok=True)
    (spec.parent / path).write_text("mine")
    before = read_files(spec.parent)
    with pytest.raises(SpecError, match="-o DIR"):
        build(spec)
    assert read_files(spec.parent) == before


def test_an_edited_package_is_not_overwritten(spec):
    with (build(spec) / "__init__.py").open("a") as file:
        file.write("# mine\n")
    with pytest.raises(SpecError, match="edited"):
        build(spec)


@pytest.mark.parametrize("name", ["torch", "json", "gcomp", "class", "3d", "a+b", "__main__"])
def test_a_name_that_python_has_taken_or_cannot_import_is_rejected(spec, name):
    with pytest.raises(SpecError, match="rename the spec"):
        build(spec.rename(spec.with_stem(name)))


def test_a_dash_in_the_file_name_becomes_an_underscore(spec):
    assert build(spec.rename(spec.with_stem("my-model"))).name == "my_model"


@pytest.mark.parametrize("failing", range(3))
def test_a_build_that_fails_while_writing_leaves_the_last_package(spec, monkeypatch, failing):
    directory, moves, replace = build(spec), iter(range(3)), type(spec).replace

    def move(source, target):
        if next(moves) == failing:
            raise OSError(28, "No space left on device")
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SpecError, match="No space left"):
        patch.setattr(type(spec), "replace", move)
        build(spec, width=3)
    assert get_output_width(directory) == 2
    assert get_output_width(build(spec, width=4)) == 4


def test_a_package_of_another_version_names_the_command(spec):
    (algebra,) = build(spec, width=3).glob("algebra-*.json")
    algebra.write_text(json.dumps(json.loads(algebra.read_text()) | {"versions": [0, 0]}))
    with pytest.raises(ImportError, match=re.escape(f"run `gcomp build {spec} --set width=3`")):
        import_package(algebra.parent)


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_package_older_than_its_spec_names_the_command(spec, elsewhere):
    directory = spec.parent / "built" if elsewhere else None
    package_directory = compiler.build(compiler.check(spec, {"width": 3}), directory)
    spec.write_text(SPEC.replace("linear(x", "linear(2 * x"))
    os.utime(spec, (0, 0))
    command = f"gcomp build {spec}{f' -o {directory}' * elsewhere} --set width=3"
    with pytest.warns(UserWarning, match=re.escape(f"older than its spec; run `{command}`")):
        assert get_output_width(package_directory) == 3


@pytest.mark.filterwarnings("error")
def test_a_spec_that_was_only_saved_again_or_removed_is_no_change(spec):
    directory = build(spec)
    spec.write_text(SPEC, encoding="utf-8-sig", newline="\r\n")
    assert get_output_width(directory) == 2
    spec.unlink()
    assert get_output_width(directory) == 2


def test_a_package_imports_from_a_zip_file(spec, monkeypatch):
    archive = shutil.make_archive(spec.parent / "shipped", "zip", spec.parent, build(spec).name)
    monkeypatch.syspath_prepend(archive)
    assert importlib.import_module("net").M.outputs[0].width == 2


def test_a_package_runs_without_the_spec_the_parser_or_triton(spec):
    build(spec)
    spec.unlink()
    script = (
        "import sys, torch, net; assert net.M()(torch.ones(5, 1)).shape == (5, 2);"
        "print([*{'lark', 'gcomp.layers', 'gcomp.lowering.linear', 'net.kernels'} & sys.modules.keys()])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=spec.parent, text=True) == "[]\n"


def test_load_follows_the_text_and_the_constants(spec):
    assert gcomp.load(spec) is gcomp.load(str(spec))
    assert gcomp.load(spec, width=5).M.outputs[0].width == 5
    spec.write_text(SPEC.replace("2", "7"))
    assert gcomp.load(spec).M.outputs[0].width == 7
    assert list(spec.parent.iterdir()) == [spec]


def test_load_takes_any_file_name(spec):
    assert gcomp.load(spec.rename(spec.with_stem('torch"""\n'))).M.outputs[0].width == 2


def test_load_repairs_a_damaged_entry(spec):
    name = gcomp.load(spec, width=9).__name__
    del sys.modules[name]
    (cache.get_subdirectory("packages") / name / "__init__.py").write_text("half a fi")
    assert gcomp.load(spec, width=9).M.outputs[0].width == 9


def test_load_passes_warnings_on(spec):
    spec.write_text("group O3\nmodel M(x: 0e) { return mlp(x, 2) }")
    with pytest.warns(UserWarning, match="ends in SiLU"):
        gcomp.load(spec)


def test_processes_can_load_on_one_cold_cache(spec, monkeypatch):
    monkeypatch.setenv("GCOMP_CACHE_DIR", str(spec.parent / "cache"))
    command = [sys.executable, "-c", "import gcomp, sys; gcomp.load(sys.argv[1]).M()", spec]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(3)]] == [0] * 3


@pytest.mark.parametrize("failing", ["os.mkdir", "pathlib.Path.write_bytes"])
def test_load_needs_no_room_on_disk(spec, monkeypatch, backend, device, failing):
    def fail(*arguments, **options):
        raise OSError(28, "No space left on device")

    spec.write_text(f"{SPEC}# {backend} {failing}")
    monkeypatch.setenv("GCOMP_CACHE_DIR", str(spec.parent / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(failing, fail)
        model = gcomp.load(spec).M().to(device)
    assert torch.equal(model(torch.ones(1, 1, device=device))[0], model.linear_1.weight)
    assert not list(spec.parent.glob("cache/packages/*"))


# Widths whose kernels no other test has made ready
@pytest.mark.parametrize(
    ("fields", "change"),
    [(37, build), (41, lambda spec: shutil.rmtree(spec.parent))],
    ids=["rebuilt", "removed"],
)
def test_a_running_model_outlives_its_package(spec, backend, device, fields, change):
    model = import_package(build(spec, width=fields)).M().to(device)
    change(spec)
    assert torch.equal(model(torch.ones(1, 1, device=device))[0], model.linear_1.weight)
