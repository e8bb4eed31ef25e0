import signal
import subprocess
import sys

import pytest

from gcomp import compiler
from gcomp.package import staging

KILL_DURING_BUILD = """
import os, pathlib, signal, sys
from gcomp import compiler
pathlib.Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
compiler.build(compiler.check(sys.argv[1]))
"""


@pytest.fixture
def spec_path(tmp_path):
    path = tmp_path / "staged.geq"
    path.write_text("group O3\nmodel M(x: 0e) { return linear(x) }\n")
    return path


def test_the_next_build_removes_the_staging_directory_of_a_killed_build(spec_path):
    assert subprocess.run([sys.executable, "-c", KILL_DURING_BUILD, spec_path]).returncode == -signal.SIGKILL
    assert len(list(spec_path.parent.glob(".gcomp-*/kernels.py"))) == 1
    compiler.build(compiler.check(spec_path))
    assert sorted(path.name for path in spec_path.parent.iterdir()) == ["staged", "staged.geq"]


def test_a_build_keeps_the_directories_of_a_concurrent_build_and_of_the_user(spec_path):
    (user_directory := spec_path.with_name(".gcomp-settings")).mkdir()
    (user_directory / "notes.txt").write_text("keep")
    with staging.create_staging_directory(spec_path.parent) as concurrent_directory:
        (concurrent_directory / "kernels.py").write_text("")
        compiler.build(compiler.check(spec_path))
        assert (concurrent_directory / "kernels.py").exists()
    assert list(spec_path.parent.glob(".gcomp-*")) == [user_directory]


def test_a_directory_that_is_removed_before_it_is_locked_is_replaced(tmp_path, monkeypatch):
    make_directory = staging.tempfile.mkdtemp

    def make_directory_during_another_build(**options):
        monkeypatch.undo()
        path = make_directory(**options)
        with staging.create_staging_directory(tmp_path):
            return path

    monkeypatch.setattr(staging.tempfile, "mkdtemp", make_directory_during_another_build)
    with staging.create_staging_directory(tmp_path) as directory:
        assert list(tmp_path.iterdir()) == [directory]
