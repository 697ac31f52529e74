"""Rewrites lists, as NumPy, R, Spark and PostgreSQL print them, to the form that features read.

That form is a list as JSON or Python writes it. Arrow and TensorFlow both use RE2, so the same
steps serve files, requests and a SavedModel.
"""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from tpuexp import InputFeature, OutputFeature
from tpuexp.typing import Tensor

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NOT_IN_WORD = r'\s,"\\\[\]{}\x1e\x1f'
_WORD = rf"[^'{_NOT_IN_WORD}][^{_NOT_IN_WORD}]*"
_BARE = rf"{_WORD}(?: +{_WORD})*"
_NULL = "None|nan|NaN|null|NULL|<NA>"
_NUMBER = rf"[-+]?[\d.]+(?:[eE][-+]?\d+)?|{_NULL}"
_CALL = r"(?:np\.|numpy\.)?array|tensor|frozenset|set|[lL]ist|c|WrappedArray|ArraySeq"
_CALL_OF_LIST = rf"(?s)^(?:{_CALL})\(([\[{{].*[\]}}])(?:,\s*(?:dtype|shape)=[^\]}}]*)?\)$"
_NUMPY_SCALAR = rf"np\.\w+\(({_QUOTED}|[^()]*)\)"
_ENCLOSED = rf"(?s)^(?:(?:ARRAY)?\[(.*)\]|(?:{_CALL})?\((.*)\)|\{{(.*)\}}|character\(0\))$"
# Between two control characters, a bare item can be told from a quoted one.
_ITEMS_TO_LIST = (
    (rf"[\s,]*(?:[ub]?({_QUOTED})|({_BARE}))[\s,]*", "\\1\x1e\\2\x1f"),
    (rf"\x1e(?:{_NULL})\x1f", ""),
    (r"\x1e\x1f", ","),
    (r"\x1e([^\x1f]*)\x1f", r'"\1",'),
    (r"(?s)^(.*?)[\s,]*$", r"[\1]"),
)
LIST_TYPES = ("set", "sequence", "vector", "timeseries", "tokens", "pretrained_tokens", "tags")


@dataclass(frozen=True)
class StringOps:
    """The three functions of Arrow, or of TensorFlow, that the steps are made of."""

    replace: Callable[[Tensor, str, str], Tensor]
    matches: Callable[[Tensor, str], Tensor]
    where: Callable[[Tensor, Tensor, Tensor], Tensor]


ARROW = StringOps(pc.replace_substring_regex, pc.match_substring_regex, pc.if_else)


def as_lists_for(
    feature: InputFeature | OutputFeature, cells: Tensor, ops: StringOps = ARROW
) -> Tensor:
    """Rewrite the cells of a feature whose type is one of `LIST_TYPES`."""
    if feature.base_type in ("vector", "timeseries"):
        return in_square_brackets(cells, ops)
    is_set = feature.base_type == "set"
    if getattr(feature, "separator", None) != "list":
        # Brackets may be part of an item here, or be the tokens of a sequence.
        return as_lists(cells, ops, bare_items=False) if is_set else cells
    if is_set:
        # R writes a list of one as that item. Spaces are part of it, unless no known item has any.
        known = getattr(feature, "vocabulary", ())
        gap = r"[\s,]+" if known and not any(" " in item for item in known) else ","
        listed = ops.replace(ops.replace(cells, gap, ","), r"(?s)^(.+)$", r"[\1]")
        is_bare = ops.matches(in_square_brackets(cells, ops), _all(_BARE))
        cells = ops.where(is_bare, listed, cells)
    return as_lists(cells, ops)


def in_square_brackets(cells: Tensor, ops: StringOps = ARROW) -> Tensor:
    """Turn `{1,2}`, `c(1, 2)` and `array([1, 2])` into `[1, 2]`, and leave other cells alone."""
    plain = ops.replace(ops.replace(cells, _CALL_OF_LIST, r"\1"), _NUMPY_SCALAR, r"\1")
    return ops.where(
        ops.matches(plain, _ENCLOSED), ops.replace(plain, _ENCLOSED, r"[\1\2\3]"), cells
    )


def as_lists(cells: Tensor, ops: StringOps = ARROW, *, bare_items: bool = True) -> Tensor:
    """Rewrite each cell that is a list, and leave the others as they are."""
    bracketed = in_square_brackets(cells, ops)
    items = ops.replace(bracketed, r"(?s)^\[(.*)\]$", r"\1")
    items = ops.where(ops.matches(items, _all(_NUMBER)), ops.replace(items, r"\s+", ","), items)
    items = ops.where(ops.matches(items, r"""^[^,"']*$"""), ops.replace(items, "[;|]", ","), items)
    is_valid = ops.matches(items, _all(rf"[ub]?(?:{_QUOTED})|{_BARE if bare_items else _NULL}"))
    for pattern, replacement in _ITEMS_TO_LIST:
        items = ops.replace(items, pattern, replacement)
    return ops.where(
        ops.matches(bracketed, r"(?s)^\[.*\]$"), ops.where(is_valid, items, cells), cells
    )


def has_quoted_item(cells: pa.Array) -> pa.Array:
    """Tell which cells are lists with an item in quotes, which ordinary text does not resemble."""
    return pc.match_substring_regex(in_square_brackets(cells), rf"^\[\s*[ub]?(?:{_QUOTED})")


def _all(item: str) -> str:
    """Return the pattern of any number of such items, with commas or spaces between them."""
    return rf"^[\s,]*(?:(?:{item})(?:[\s,]+(?:{item}))*[\s,]*)?$"
