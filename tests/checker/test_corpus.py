"""Invalid specs and their messages. After changing a message, run this file as a module and read the diff."""

import re
from pathlib import Path

import pytest

from gcomp.support.diagnostics import SpecError
from tests.specs import check_model

FILES = sorted(Path(__file__).with_name("corpus").glob("*.txt"))


def read_cases(path):
    """Each is `=== title`, a spec, `---` and the message."""
    return re.findall(r"=== ([^\n]*)\n(.*?)^---\n(.*?)(?=^===|\Z)", path.read_text("utf-8"), re.S | re.M)


def get_error_message(spec):
    with pytest.raises(SpecError) as caught:
        check_model(spec)
    # The list of all layers would change with each new one.
    return re.sub(r"(the layers are \w+), .*", r"\1, ...", f"{caught.value}\n\n")


@pytest.mark.parametrize(
    ("spec", "expected"),
    [pytest.param(*case, id=title) for path in FILES for title, *case in read_cases(path)],
)
def test_an_invalid_spec_gets_its_message(spec, expected):
    assert get_error_message(spec) == expected


if __name__ == "__main__":
    for path in FILES:
        entries = [
            f"=== {title}\n{spec}---\n{get_error_message(spec)}" for title, spec, _ in read_cases(path)
        ]
        path.write_text("".join(entries), "utf-8")
