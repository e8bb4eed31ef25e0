import random
import re
import unicodedata

import pytest

from gcomp import compiler
from gcomp.checker.report import format_report
from gcomp.support import limits
from gcomp.support.diagnostics import SpecError
from tests.specs import EXAMPLES, check_model, format_spec


def format_as_calls(expression):
    """The expression as nested calls, in the order that the checker found."""

    def format_feature(feature):
        inputs = ", ".join(map(format_feature, feature.inputs))
        return f"{feature.site.layer}({inputs})" if inputs else feature.site.path[0]

    return format_feature(check_model(format_spec("O3", "a: 0e, b: 0e", expression)).models[0].outputs[0])


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a |> relu |> tanh", "tanh(relu(a))"),
        ("a |> concat(b)", "concat(a, b)"),
        ("a + b |> relu", "relu(+(a, b))"),
        ("a |> relu + a", "+(relu(a), a)"),
        ("a |> relu + a |> tanh", "tanh(+(relu(a), a))"),
        ("a + (a |> relu)", "+(a, relu(a))"),
        ("(a + a) |> relu", "relu(+(a, a))"),
        ("a - b * a - b", "-(-(a, *(b, a)), b)"),
        ("a / 2 + b |> relu", "relu(+(/(a), b))"),
        ("a\n  |> relu\n\n  # why\n  + b\n  - a", "-(+(relu(a), b), a)"),
        ("a *\n  b |>\n  relu", "relu(*(a, b))"),
        ("concat(\n  a,\n  b,\n)", "concat(a, b)"),
    ],
)
def test_pipes_and_long_lines(expression, expected):
    assert format_as_calls(expression) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("0e+1o", "0e + 1o"),
        ("32x1e+2e", "32x1e + 2e"),
        ("1e+2x0e", "1e + 2x0e"),
        ("1e+20x0e", "1e + 20x0e"),
        ("1e+2o", "1e + 2o"),
        ("32x0e + 64x0e", "96x0e"),
        ("0e + 1o + 0e", "0e + 1o + 0e"),
        ("2 * (0e + 3x1o)", "2x0e + 6x1o"),
        ("1e2 * 0e", "100x0e"),
        ("1.0e+2 * 0e", "100x0e"),
        ("1e-1 * 30 * 0e", "3x0e"),
        ("(7 // 2 + 7 % 4 - 2^2) * 0e", "2x0e"),
        ("(-2 ** 2 + sqrt(25)) * 0e + 0x1o", "0e"),
        ("max(2, floor(pi)) * 0e", "3x0e"),
    ],
)
def test_irreps_and_numbers(source, expected):
    assert str(check_model(format_spec("O3", f"x: {source}", "x")).models[0].outputs[0]) == expected


def test_declaration_keywords_are_names_elsewhere():
    spec = (
        "group O3\nmodel M(feature: 0e) {\n  model = linear(feature, 2x0e)\n  block = model\n  return block }"
    )
    assert str(check_model(spec).models[0].outputs[0]) == "2x0e"


SAMPLE = (EXAMPLES / "p4cnn.geq").read_text().replace("Hidden", "Caché") + "# 旋转\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.replace("    ", "\t"),
        SAMPLE.replace(" ", "\u00a0"),
        SAMPLE.rpartition("}")[0] + "}",
        SAMPLE.replace("Caché", unicodedata.normalize("NFD", "Caché"), 1),
        SAMPLE.replace("Caché", "छिपा"),
        SAMPLE.replace(" {", "\n{"),
    ],
    ids=["bom", "crlf", "cr", "tabs", "no-break", "unended", "decomposed", "marks", "braces"],
)
def test_encoding_and_whitespace_do_not_change_the_model(text, tmp_path):
    (tmp_path / "spec.geq").write_bytes(text.encode())
    assert format_report(compiler.check(tmp_path / "spec.geq").models[0]) == format_report(
        check_model(SAMPLE).models[0]
    )


def test_a_long_pipe_does_not_count_as_nesting():
    assert len(check_model(format_spec("O3", "x: 0e", "x" + " |> relu" * 3000)).models[0].features) == 3001


@pytest.mark.parametrize(
    "expression", ["(" * 5000 + "x" + ")" * 5000, "-" * 5000 + "x", "2^" * 5000 + "2"], ids="(-^"
)
def test_deep_nesting_is_rejected(expression):
    with pytest.raises(SpecError, match=f"more than {limits.NESTING} deep") as caught:
        check_model(format_spec("O3", "x: 0e", expression))
    assert len(str(caught.value)) < 500


def test_a_message_has_no_control_characters():
    with pytest.raises(SpecError) as caught:
        check_model("group O3\nmodel M(x: 0e) { return y } # \x1b[2J\n")
    assert "\x1b" not in str(caught.value)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.geq")), ids=lambda path: path.stem)
def test_a_mutated_spec_lowers_or_gets_a_located_error(path):
    generator = random.Random(0)
    tokens = re.findall(r"\w+|\|>|\S|\n", re.sub("#.*", "", path.read_text()))
    for _ in range(150):
        mutated = list(tokens)
        mutated[generator.randrange(len(tokens))] = generator.choice(
            [*tokens, "", "0", "-1", "[2, 1]", "true"]
        )
        try:
            compiler.build_programs(check_model(" ".join(mutated)))
        except SpecError as error:
            assert re.match(r"spec.geq:\d+:\d+: error: ", str(error))
