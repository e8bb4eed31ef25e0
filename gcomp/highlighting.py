"""Pygments' lexer for specs. It knows no list of layers, so a new layer needs no change here."""

from typing import ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, Whitespace

_TYPES = ("grid", "nodes", "edges", "graph", "index", "trivial", "regular", "vector", "defining")


class GeqLexer(RegexLexer):
    name = "geq"
    aliases = ["geq"]  # noqa: RUF012
    filenames = ["*.geq"]  # noqa: RUF012

    tokens: ClassVar = {
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (r"(block|model)(\s+)(\w+)", bygroups(Keyword, Whitespace, Name.Class)),
            (words(("group", "const", "feature", "repeat", "return", "of"), suffix=r"\b"), Keyword),
            (words(("true", "false"), suffix=r"\b"), Keyword.Constant),
            (words(_TYPES, suffix=r"\b"), Keyword.Type),
            (r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?(?![\w.])", Number),
            (r"(\d+x)?\d+[eo]\b", Keyword.Type),
            (r"(\|>)(\s*)(\w+)", bygroups(Operator, Whitespace, Name.Function)),
            (r"\w+(?=\()", Name.Function),
            (r"(\w|[^\x00-\x7f\s])+", Name),
            (r"\|>|[-+*/%^=]", Operator),
            (r"[()\[\]{},:]", Punctuation),
        ]
    }
