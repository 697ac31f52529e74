"""Fills the templates. A page holds all that it needs, and its policy forbids any request."""

import os
import shlex
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from tpuexp.config.keys import flatten
from tpuexp.config.overrides import format_value
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.report import formatting, views
from tpuexp.report.advice import Advice, advice_for_run, advice_for_study
from tpuexp.report.page import run_figures, sweep_figures
from tpuexp.report.views import RunFacts, studies_in
from tpuexp.runs.folder import Folder, kind_of
from tpuexp.runs.remote.staging import with_urls
from tpuexp.runs.sweep_folder import SweepFolder, best_run

_MARK = b'<meta name="generator" content="tpuexp">'


def write_reports(path: Path) -> None:
    """Of a run; or of a sweep, its studies, and the best run of each."""
    folders = [Folder(path)]
    if folders[0].has_config and kind_of(path) == "sweep":
        sweeps = [SweepFolder(path), *(s.folder for s in studies_in(path) if s.name)]
        folders = [*sweeps, *(sweep.best for sweep in sweeps)]
    for folder in folders:
        if folder.has_config:
            atomic.write_text(folder.report_file, page_for([folder.path]))


def page_for(paths: Sequence[Path]) -> str:
    for path in paths:
        if kind_of(path) and not Folder(path).has_config:
            raise UserError(f"{path} has nothing to report yet.")
    if len(paths) > 1:
        return _comparison(paths)
    (path,) = paths
    if kind_of(path) == "run":
        return _render("run.html", path, run=RunFacts(path))
    result = SweepFolder(path).read("result.json")
    return _render("sweep.html", path, result=result, studies=studies_in(path))


def summary_of(path: Path, status: str) -> str:
    """A few lines for a notebook's cell, with no script or style."""
    folder = Folder(path)
    is_sweep = folder.has_config and kind_of(path) == "sweep"
    return _render(
        "summary.html",
        path,
        folder=folder,
        status=status,
        result=folder.read("result.json"),
        studies=studies_in(path) if is_sweep else [],
        advice=advice_for(path) if folder.has_config and status == "complete" else [],
    )


def advice_for(path: Path) -> list[Advice]:
    if kind_of(path) == "run":
        return advice_for_run(RunFacts(path))
    return [advice for study in studies_in(path) for advice in advice_for_study(study)]


def is_report(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as content:
        return _MARK in content.read(512)


def _comparison(paths: Sequence[Path]) -> str:
    root = Path(os.path.commonpath([path.parent for path in paths]))
    runs = {
        str(path.relative_to(root)) if with_urls(str(path)) == str(path) else str(path): RunFacts(
            best_run(SweepFolder(path)).path if kind_of(path) == "sweep" else path
        )
        for path in paths
    }
    configs = [flatten(run.config) for run in runs.values()]
    digests = {run.data["digest"] for run in runs.values()}
    values = {
        key: [_spelled(config[key]) if key in config else "" for config in configs]
        for key in sorted({key for config in configs for key in config})
    }
    differences = {key: row for key, row in values.items() if len(set(row)) > 1}
    facts = {"runs": runs, "differences": differences, "has_one_data_set": len(digests) == 1}
    return _render("comparison.html", Path(f"{len(runs)} runs"), **facts)


def _render(template: str, path: Path, **facts: Any) -> str:
    name = "/".join(path.parts[-2:]) if path.name == "best" else Path(with_urls(str(path))).name
    return _templates().get_template(template).render(name=name, **facts)


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else format_value(value)


@cache
def _templates() -> jinja2.Environment:
    from plotly.offline import get_plotlyjs

    def as_text(value: Any) -> Any:
        return formatting.printable(value) if type(value) is str else value

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters |= {
        "score": formatting.score,
        "duration": formatting.duration,
        "setting": formatting.setting,
    }
    templates.filters |= {"spelled": _spelled, "flat": flatten, "short_keys": formatting.short_keys}
    templates.filters["command"] = lambda words: shlex.join(map(with_urls, words))
    templates.globals |= {
        "run_figures": run_figures,
        "sweep_figures": sweep_figures,
        "views": views,
    }
    templates.globals |= {"advice_for_run": advice_for_run, "advice_for_study": advice_for_study}
    templates.globals["plotly_js"] = Markup(get_plotlyjs())
    return templates
