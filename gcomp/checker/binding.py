"""Matches the arguments of a call to the parameters of a layer or a block."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gcomp.layers.framework.values import SpecValue
from gcomp.support.diagnostics import Span, SpecError, format_count, join_words, suggest_name
from gcomp.syntax import tree

_ALIASES = {
    "kernel_size": "kernel",
    "padding_mode": "boundary",
    "out_type": "T",
    "irreps_out": "T",
    "r_max": "cutoff",
    "num_basis": "n",
    "g": "graph",
}
_PIPE_HINT = "the pipe already gives the first argument"


class EvaluatedArgument(NamedTuple):
    """An argument that already has a value, such as the left side of a pipe."""

    span: Span
    value: SpecValue


ArgumentNode = tree.Expression | EvaluatedArgument
# The arguments by parameter name, and the positional arguments beyond the named parameters
Binding = tuple[dict[str, ArgumentNode], list[ArgumentNode]]


def bind_arguments(
    call: tree.Call,
    piped: EvaluatedArgument | None,
    names: Sequence[str],
    optional: Collection[str] = (),
    variadic: str = "",
    keyword_only: Collection[str] = (),
) -> Binding:
    """`variadic` names the parameter that takes any further positional arguments, if there is one."""
    function = call.function.text
    keywords, names = names, [name for name in names if name not in keyword_only]
    usage = f"call it as `{function}({', '.join([*names, *[f'{variadic}...'] * bool(variadic)])})`"
    if keyword_only:
        usage += f", with optional {join_words(f'`{name}=`' for name in keyword_only)}"
    positional: list[ArgumentNode] = [piped] if piped else []
    named: dict[str, ArgumentNode] = {}
    for argument in call.arguments:
        keyword = argument.keyword
        if not keyword:
            if named:
                raise SpecError(argument.value.span, "an argument without a name follows one with a name")
            positional.append(argument.value)
        elif keyword.text not in keywords:
            fix = suggest_name(keyword.text, keywords, _ALIASES) or usage
            raise SpecError(keyword.span, f"`{function}` has no argument `{keyword.text}`", fix)
        elif keyword.text in named or keyword.text in names[: len(positional)]:
            fix = _PIPE_HINT if piped and keyword.text == names[0] else ""
            raise SpecError(keyword.span, f"`{keyword.text}` is given twice", fix)
        else:
            named[keyword.text] = argument.value
    if len(positional) > len(names) and not variadic:
        reason = f"`{function}` takes {format_count(len(names), 'argument')}, but gets {len(positional)}"
        fix = _PIPE_HINT if piped else usage
        raise SpecError(positional[len(names)].span, reason, fix)
    arguments = dict(zip(names, positional)) | named
    if missing := [f"`{name}`" for name in names if name not in arguments and name not in optional]:
        raise SpecError(call.span, f"`{function}` needs {join_words(missing)}", usage)
    return arguments, positional[len(names) :]
