"""Writes docs/api.md from the docstrings of the public API: `python docs/make_api.py`.

It reads the source, because attribute docstrings exist only there, and because annotations are
shorter as they are written than as Python evaluates them.
"""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from types import ModuleType

import tpuexp
import tpuexp.testing
import tpuexp.typing

PAGE = Path(__file__).with_name("api.md")

_INTRODUCTION = """\
# API reference

This page describes every public name in tpuexp. For examples, see
[Python and notebooks](python.md) and [Plugins](plugins.md).

The page is generated from the docstrings. To change it, edit those and run
`python docs/make_api.py`."""

_SHOWN_DECORATORS = {"abstractmethod": "abstract", "classmethod": "class method"}


@dataclass(frozen=True)
class Definition:
    """A class, function or attribute, with its docstring."""

    name: str
    node: ast.stmt
    docstring: str
    bases: tuple[type, ...] = ()

    @property
    def title(self) -> str:
        # The word keeps the anchors of `Run` and `run` apart.
        return f"class {self.name}" if isinstance(self.node, ast.ClassDef) else self.name

    @property
    def link(self) -> str:
        return f"[`{self.name}`](#{self.title.lower().replace(' ', '-')})"

    @property
    def members(self) -> list["Definition"]:
        if not isinstance(self.node, ast.ClassDef):
            return []
        return [member for member in _definitions(self.node.body) if _is_public(member.name)]


def sections() -> dict[str, list[Definition]]:
    """Return the definitions under each heading of the page."""
    public = [getattr(tpuexp, name) for name in tpuexp.__all__]
    ancestors = [base for value in public if inspect.isclass(value) for base in value.__mro__]
    bases = [base for base in dict.fromkeys(ancestors) if _is_ours(base) and base not in public]
    testing = [getattr(tpuexp.testing, name) for name in tpuexp.testing.__all__]
    aliases = _definitions(_statements(tpuexp.typing))
    return {
        "`tpuexp`": [_definition_of(value) for value in public],
        "Inherited members": [_definition_of(base) for base in bases],
        "`tpuexp.testing`": [_definition_of(value) for value in testing],
        "`tpuexp.typing`": [alias for alias in aliases if _is_public(alias.name)],
    }


def page() -> str:
    """Return the text of docs/api.md."""
    blocks = [_INTRODUCTION]
    for heading, definitions in sections().items():
        blocks.append(f"## {heading}")
        if len(definitions) > 1:
            blocks.append(", ".join(definition.link for definition in definitions))
        for definition in definitions:
            blocks.extend(_describe(definition))
    return "\n\n".join(block for block in blocks if block) + "\n"


def _describe(definition: Definition) -> Iterator[str]:
    yield f"### {definition.title}"
    if isinstance(definition.node, ast.FunctionDef):
        yield f"`{_signature(definition)}`"
    yield definition.docstring
    if definition.bases:
        links = ", ".join(_definition_of(base).link for base in definition.bases)
        yield f"It also has the members of {links}."
    for member in definition.members:
        yield f"- `{_signature(member)}`{_remarks(member)}"
        yield "\n".join(f"  {line}".rstrip() for line in member.docstring.splitlines())


def _signature(definition: Definition) -> str:
    node = definition.node
    if not isinstance(node, ast.FunctionDef):
        return ast.unparse(node)
    returns = ast.unparse(node.returns) if node.returns else "None"
    if any(name.endswith("property") for name in _decorators(node)):
        return f"{node.name}: {returns}"
    first, _, others = ast.unparse(node.args).partition(", ")
    parameters = others if first in ("self", "cls") else ast.unparse(node.args)
    return f"{node.name}({parameters}) -> {returns}"


def _remarks(definition: Definition) -> str:
    decorators = _decorators(definition.node)
    remarks = [remark for name, remark in _SHOWN_DECORATORS.items() if name in decorators]
    return f" ({', '.join(remarks)})" if remarks else ""


def _decorators(node: ast.stmt) -> list[str]:
    return [ast.unparse(decorator) for decorator in getattr(node, "decorator_list", [])]


def _definition_of(value: type) -> Definition:
    module = inspect.getmodule(value)
    assert module
    found = {definition.name: definition for definition in _definitions(_statements(module))}
    own = found[value.__name__]
    bases = tuple(filter(_is_ours, getattr(value, "__bases__", ())))
    return Definition(own.name, own.node, own.docstring, bases)


def _statements(module: ModuleType) -> list[ast.stmt]:
    """Return the module's statements, as they are when it runs rather than when it is checked."""
    statements: list[ast.stmt] = []
    for statement in ast.parse(inspect.getsource(module)).body:
        statements.extend(statement.orelse if isinstance(statement, ast.If) else [statement])
    return statements


def _definitions(statements: list[ast.stmt]) -> Iterator[Definition]:
    for node, following in zip_longest(statements, statements[1:]):
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                yield Definition(name, node, ast.get_docstring(node) or "")
            case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
                yield Definition(name, node, _attribute_docstring(following))


def _attribute_docstring(following: ast.stmt | None) -> str:
    match following:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return inspect.cleandoc(text)
    return ""


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in ("__init__", "__call__")


def _is_ours(value: type) -> bool:
    return value.__module__.startswith("tpuexp.")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
