"""Writes the experiment file that `tpuexp init` prints, with a line for each column."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from tpuexp.config.yaml_files import as_comment, to_short_yaml
from tpuexp.typing import JsonObject

_HEADING = """\
# yaml-language-server: $schema=tpuexp.schema.json
# Inferred from the data. Edit it, save it as my.yaml, and then run:
#   tpuexp experiment=my.yaml             train once
#   tpuexp experiment=my.yaml -m          tune the hyperparameters
#   tpuexp schema > tpuexp.schema.json    let your editor complete and check this file
"""
_VALUES_SHOWN, _LONGEST_VALUE, _LONGEST_GLIMPSE, _LAST_COMMENT_COLUMN = 4, 30, 44, 52

_Line = tuple[str, str]
"""Some YAML, and the column that it is about."""


def experiment_file(problem: JsonObject, model: str, samples: Mapping[str, Sequence[str]]) -> str:
    """`samples` has some values of each column."""
    lines = list(_problem_lines(problem))
    width = min(max((len(text) for text, name in lines if name), default=0), _LAST_COMMENT_COLUMN)
    commented = (
        f"{text:<{width}}  {as_comment(_glimpse(samples[name]))}" if name in samples else text
        for text, name in lines
    )
    body = textwrap.indent("\n".join(commented), "  ")
    return f"{_HEADING}problem:\n{body}\n{to_short_yaml({'model': model})}\n"


def _problem_lines(problem: JsonObject) -> Iterator[_Line]:
    features = problem.get("features") or {}
    for key, value in problem.items():
        if key in ("id", "ignore") and value and isinstance(value, list):
            yield f"{key}:", ""
            yield from ((_indented([name]), name) for name in dict.fromkeys(value))
        elif key != "features":
            yield to_short_yaml({key: value}), ""
    if features:
        yield "features:", ""
    target = problem.get("target")
    targets = target if isinstance(target, list) else [target]
    by_type = defaultdict(list)
    for name, settings in features.items():
        if name not in targets:
            by_type[settings.get("type")].append(name)
    groups = {f"{len(names):,} of type {kind}": names for kind, names in by_type.items()}
    groups["to predict"] = [name for name in features if name in targets]
    for title, names in groups.items():
        if names:
            yield f"  {as_comment(title)}", ""
            yield from ((_indented({name: features[name]}), name) for name in names)


def _indented(value: JsonObject | list[str]) -> str:
    return textwrap.indent(to_short_yaml(value), "  ")


def _glimpse(values: Sequence[str]) -> str:
    """Return the first few different values, and an ellipsis if there are more."""
    distinct = list(dict.fromkeys(filter(None, (" ".join(value.split()) for value in values))))
    shown: list[str] = []
    for value in distinct[:_VALUES_SHOWN]:
        short = value if len(value) <= _LONGEST_VALUE else f"{value[: _LONGEST_VALUE - 3]}..."
        if len(", ".join([*shown, short])) > _LONGEST_GLIMPSE:
            break
        shown.append(short)
    if len(shown) < len(distinct) and not shown[-1].endswith("..."):
        shown.append("...")
    return ", ".join(shown) or "no values"
