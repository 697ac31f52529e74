"""Writes docs/api.md from the docstrings of the public API: `python docs/make_api.py`.

It reads the source, because attribute docstrings exist only there, and because annotations are
shorter as they are written than as Python evaluates them.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import zip_longest
from pathlib import Path
from types import ModuleType

import tpuexp
import tpuexp.testing
import tpuexp.typing

PAGE = Path(__file__).with_name("api.md")

_INTRODUCTION = """\
# API reference

This page describes every public name in tpuexp. Import each from `tpuexp`, unless its section names
another module. For examples, see [Python and notebooks](python.md) and [Plugins](plugins.md).

The page is generated from the docstrings. To change it, edit those and run
`python docs/make_api.py`."""

# A public name is listed under the first heading whose prefix its module has.
_HEADINGS = {
    "tpuexp.scripting.": "Training and results",
    "tpuexp.core.errors": "Errors",
    "tpuexp.catalog.": "Contracts for plugins",
    "tpuexp.": "Helpers for plugins",
}
_SHOWN_DECORATORS = {"abstractmethod": "abstract", "classmethod": "class method"}
_DOCSTRING_SECTIONS = ("Args:", "Attributes:", "Raises:")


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
        """Its public members. Those of a private base class count as its own."""
        if not isinstance(self.node, ast.ClassDef):
            return []
        members = [member for member in _definitions(self.node.body) if _is_shown(member)]
        for base in self.bases:
            if not _is_public(base.__name__):
                members += [m for m in _definition_of(base).members if m.name != "__init__"]
        return members


def sections() -> dict[str, list[Definition]]:
    """Return the definitions under each heading of the page."""
    public = [getattr(tpuexp, name) for name in tpuexp.__all__]
    found: dict[str, list[Definition]] = {heading: [] for heading in _HEADINGS.values()}
    for value in public:
        prefix = next(filter(value.__module__.startswith, _HEADINGS))
        found[_HEADINGS[prefix]].append(_definition_of(value))

    ancestors = [base for value in public if inspect.isclass(value) for base in value.__mro__]
    found["Base classes, which are not imported directly"] = [
        _definition_of(base)
        for base in dict.fromkeys(ancestors)
        if _is_ours(base) and _is_public(base.__name__) and base not in public
    ]
    testing = [getattr(tpuexp.testing, name) for name in tpuexp.testing.__all__]
    found["Contract tests, in `tpuexp.testing`"] = [_definition_of(value) for value in testing]
    aliases = _module_definitions(tpuexp.typing).values()
    found["Types, in `tpuexp.typing`"] = [alias for alias in aliases if _is_public(alias.name)]
    return found


def page() -> str:
    """Return the text of docs/api.md."""
    contents, blocks = ["| section | names |", "|---|---|"], []
    for heading, definitions in sections().items():
        contents.append(f"| {heading} | {', '.join(each.link for each in definitions)} |")
        blocks.append(f"## {heading}")
        for definition in definitions:
            blocks.extend(_describe(definition))
    return "\n\n".join(filter(None, [_INTRODUCTION, "\n".join(contents), *blocks])) + "\n"


def markdown(docstring: str) -> str:
    """Turn a docstring's indented code into fenced blocks, and its `Args:` and such into lists."""
    # An indented block runs on over empty lines, for as long as the next text is indented too.
    parts = re.split(r"((?:^    .*\n+)+)", docstring + "\n", flags=re.MULTILINE)
    blocks = []
    for text, indented in zip_longest(parts[::2], parts[1::2], fillvalue=""):
        text, indented = text.strip(), textwrap.dedent(indented).strip()
        blocks.append(text)
        if text.endswith(_DOCSTRING_SECTIONS):
            blocks.append(re.sub(r"^([\w*]+):", r"- `\1`:", indented, flags=re.MULTILINE))
        elif indented:
            blocks.append(f"```python\n{indented}\n```")
    return "\n\n".join(filter(None, blocks))


def _describe(definition: Definition) -> Iterator[str]:
    yield f"### {definition.title}"
    if isinstance(definition.node, ast.FunctionDef):
        yield f"`{_signature(definition.node)}`"
    yield markdown(definition.docstring)
    if bases := [base for base in definition.bases if _is_public(base.__name__)]:
        links = ", ".join(_definition_of(base).link for base in bases)
        yield f"It also has the members of {links}."
    for member in definition.members:
        yield f"- `{_signature(member.node)}`{_remarks(member.node)}"
        yield textwrap.indent(markdown(member.docstring), "  ")


def _signature(node: ast.stmt) -> str:
    if not isinstance(node, ast.FunctionDef):
        text = ast.unparse(node)
        return text.replace("field(default_factory=dict)", "{}").replace(
            "field(default_factory=list)", "[]"
        )
    # A forward reference is written in quotes.
    returns = ast.unparse(node.returns).strip("'") if node.returns else "None"
    if any(name.endswith("property") for name in _decorators(node)):
        return f"{node.name}: {returns}"
    parameters = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    return f"{node.name}({parameters}) -> {returns}"


def _remarks(node: ast.stmt) -> str:
    remarks = [remark for name, remark in _SHOWN_DECORATORS.items() if name in _decorators(node)]
    return f" ({', '.join(remarks)})" if remarks else ""


def _decorators(node: ast.stmt) -> list[str]:
    return [ast.unparse(decorator) for decorator in getattr(node, "decorator_list", [])]


def _definition_of(value: type) -> Definition:
    module = inspect.getmodule(value)
    assert module
    bases = tuple(filter(_is_ours, getattr(value, "__bases__", ())))
    return replace(_module_definitions(module)[value.__name__], bases=bases)


@cache
def _module_definitions(module: ModuleType) -> dict[str, Definition]:
    """Return what the module defines when it runs, which may differ from what mypy is shown."""
    statements: list[ast.stmt] = []
    for statement in ast.parse(inspect.getsource(module)).body:
        statements.extend(statement.orelse if isinstance(statement, ast.If) else [statement])
    return {definition.name: definition for definition in _definitions(statements)}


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


def _is_shown(member: Definition) -> bool:
    # An assignment such as `kind = "model"` only fills in an attribute that a base class describes.
    if isinstance(member.node, ast.Assign) and not member.docstring:
        return False
    return _is_public(member.name)


def _is_public(name: str) -> bool:
    return not name.startswith("_") or name in ("__init__", "__call__")


def _is_ours(value: type) -> bool:
    return value.__module__.startswith("tpuexp.")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
