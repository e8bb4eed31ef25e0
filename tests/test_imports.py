import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

LINT = "import sys, importlinter.cli; sys.exit(importlinter.cli.lint_imports(no_cache=True))"


def test_imports_point_one_way():
    # In a process of its own, since the linter switches off every logger that exists.
    run = subprocess.run([sys.executable, "-c", LINT], cwd=Path(__file__).parents[1], capture_output=True)
    assert run.returncode == 0, run.stdout.decode()


def check_no_import_cycle(package_name):
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph = grimp.build_graph(package_name, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert any(imports.values())
    TopologicalSorter(imports).prepare()


def test_no_modules_import_each_other():
    check_no_import_cycle("gcomp")


def test_a_cycle_of_type_imports_inside_a_package_is_detected(tmp_path, monkeypatch):
    (package_directory := tmp_path / "cyclic" / "inner").mkdir(parents=True)
    for directory in (package_directory, package_directory.parent):
        (directory / "__init__.py").touch()
    (package_directory / "first.py").write_text("from cyclic.inner import second")
    (package_directory / "second.py").write_text("if TYPE_CHECKING:\n    from cyclic.inner import first")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CycleError):
        check_no_import_cycle("cyclic")
