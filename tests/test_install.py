import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SPEC = "group p4\nmodel Net(x: grid of trivial) { return x |> conv(2 * regular, 3) |> relu }\n"
TRAINING = """
import sys, torch, gcomp, pygments.lexers
from net import Net
assert gcomp.__file__.startswith(sys.prefix)
assert pygments.lexers.get_lexer_for_filename("net.geq").name == "geq"
model = Net()
model(torch.randn(2, 1, 5, 5)).sum().backward()
assert all(weight.grad.any() for weight in model.parameters())
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_gcomp_builds_and_trains_with_no_compiler_and_no_triton(source, tmp_path):
    def run(*arguments, **options):
        subprocess.run(list(map(str, arguments)), cwd=tmp_path, check=True, **options)

    pip, scripts, package = [sys.executable, "-m", "pip", "-q"], tmp_path / "env/bin", f"git+{ROOT.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(*pip, "--python", scripts / "python", "install", "--no-deps", package)
    (installed,) = tmp_path.glob("env/lib/*/site-packages")
    # The dependencies are this environment's. Its own .pth files, and so the checkout, stay out.
    (installed / "others.pth").write_text(
        f"{site.getsitepackages()[0]}\nimport sys; sys.modules['triton'] = None\n"
    )
    (tmp_path / "net.geq").write_text(SPEC)
    environment = {"PATH": str(scripts), "GCOMP_CACHE_DIR": os.fspath(tmp_path / "cache")}
    run(scripts / "gcomp", "build", "net.geq", env=environment)
    run(scripts / "gcomp", "explain", "net.geq", "--html", "net.html", env=environment)
    run(scripts / "python", "-c", TRAINING, env=environment)
