"""Reads what entries and their keys say about themselves, from docstrings and comments."""

import ast
import inspect
from functools import cache
from itertools import zip_longest
from types import ModuleType


def summary_of(entry: type) -> str:
    text = inspect.cleandoc(entry.__doc__ or "").partition("\n")[0]
    return "" if text.startswith(f"{entry.__name__}(") else text  # dataclass's default docstring


def description_of(schema: type, field: str) -> str:
    """Return the string below a field, or else the comment after it, in the nearest class."""
    modules = ((owner, inspect.getmodule(owner)) for owner in schema.__mro__)
    texts = (_fields_in(m).get((owner.__name__, field)) for owner, m in modules if m)
    return next(filter(None, texts), "")


@cache
def _fields_in(module: ModuleType) -> dict[tuple[str, str], str]:
    """Python keeps neither kind of description, so they come from the module's source."""
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):  # it is compiled, or was typed into a prompt
        return {}
    lines, found = source.encode().splitlines(), {}
    for owner in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)):
        for node, following in zip_longest(owner.body, owner.body[1:]):
            match node, following:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[owner.name, name] = " ".join(text.split())
                case ast.AnnAssign(target=ast.Name(name), end_lineno=int(last)), _:
                    comment = lines[last - 1][node.end_col_offset :].decode()
                    found[owner.name, name] = comment.partition("#")[2].strip()
    return found
