"""Every spec in the docs checks, and each page's Python runs from top to bottom."""

import re
import shutil
import subprocess
import sys

import pytest

from gcomp.cli.dump import dump_stage
from tests.specs import EXAMPLES, check_model

ROOT = EXAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FAST_PAGES = ("README", "architecture", "groups", "inspecting", "symbolic", "tutorial")


def find_code_blocks(page, language):
    return re.findall(f"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def create_page_param(page):
    marks = [] if page.name.startswith(FAST_PAGES) else [pytest.mark.slow]
    return pytest.param(page, id=page.name, marks=[pytest.mark.gpu] if page.name.startswith("gpu") else marks)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_code_blocks(page, "geq")], ids=lambda page: page.name
)
def test_the_specs_of_a_page_check(page):
    for text in find_code_blocks(page, "geq"):
        assert not check_model(text).warnings


@pytest.mark.parametrize(
    "page", [create_page_param(page) for page in PAGES if find_code_blocks(page, "python")]
)
def test_the_python_of_a_page_runs(page, tmp_path):
    """A spec that follows a file name and a colon is saved under that name."""
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    for name, text in re.findall(r"`(\w+\.geq)`:\s+```geq\n(.*?)```", page.read_text("utf-8"), re.S):
        (tmp_path / name).write_text(text, "utf-8")
        if f"gcomp build {name}\n" in find_code_blocks(page, "sh"):
            subprocess.run([sys.executable, "-m", "gcomp", "build", name], cwd=tmp_path, check=True)
    (tmp_path / "page.py").write_text("\n".join(find_code_blocks(page, "python")), "utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


def test_the_architecture_page_quotes_the_dumps_of_its_spec():
    page = ROOT / "docs" / "architecture.md"
    spec = check_model(find_code_blocks(page, "geq")[0])
    stages = "types", "unfused", "fused", "backward", "algebra"
    for stage, excerpt in zip(stages, find_code_blocks(page, "text"), strict=True):
        text = "\n".join(dump_stage(spec, stage, ""))
        for line in excerpt.splitlines():
            assert re.search("^" + re.escape(line).replace(re.escape("..."), ".*") + "$", text, re.M), line
