"""Renders the templates. A page is self-contained, and its security policy forbids requests."""

import os
import shlex
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from tpuexp.config.keys import flatten
from tpuexp.core import atomic
from tpuexp.core.errors import UserError
from tpuexp.core.events import notify
from tpuexp.report import formatting, run_fields, views
from tpuexp.report.advice import Advice, advice_for_run, advice_for_study
from tpuexp.report.page import figures, model_figures, sweep_figures
from tpuexp.report.run_list import RunList
from tpuexp.report.views import RunView, load_ensemble, load_studies
from tpuexp.runs.comparing import differing_keys
from tpuexp.runs.folder import Folder, kind_of
from tpuexp.runs.remote.staging import with_urls
from tpuexp.runs.run_folder import RunFolder
from tpuexp.runs.summary import Summary
from tpuexp.runs.sweep_folder import SweepFolder, best_run
from tpuexp.typing import JsonObject

_GENERATOR_TAG = b'<meta name="generator" content="tpuexp">'
_CURVES, _RANKINGS_WITH_CURVES, _KEYS_SHOWN = 8, 10, 30


def write_reports(path: Path) -> None:
    """Write the report of a run; or those of a sweep, its studies, best runs and ensembles."""
    folders = [Folder(path)]
    if studies := load_studies(path):
        sweeps = [SweepFolder(path), *(study.folder for study in studies if study.name)]
        folders = [*sweeps, *(run for sweep in sweeps for run in (sweep.best, sweep.ensemble))]
    for folder in folders:
        if folder.has_config:
            atomic.write_text(folder.report_file, render_page([folder.path]))


def add_explanation(path: Path, run: RunFolder, explanation: JsonObject) -> Path | None:
    """Store it in the run that `path` stands for, and return the report that now shows it."""
    try:
        run.write_explanation(explanation)
        write_reports(path)
    except OSError as error:  # the caller still has its answer
        notify(f"The report in {path} stays as it was: {error.strerror}.", warning=True)
        return None
    return Folder(path).report_file


def render_page(paths: Sequence[Path]) -> str:
    for path in paths:
        kind_of(path)  # raises unless it is a run or a sweep
        if not Folder(path).has_config:
            raise UserError(f"{path} has nothing to report yet.")
    if len(paths) > 1:
        return _comparison(paths)
    (path,) = paths
    starts = Folder(path).manifest.get("starts", [])
    if kind_of(path) == "run":
        return _render("run.html", path, run=RunView(path), starts=starts)
    result, ensemble = SweepFolder(path).read("result.json"), load_ensemble(SweepFolder(path))
    context = {"result": result, "studies": load_studies(path), "ensemble": ensemble}
    return _render("sweep.html", path, starts=starts, **context)


def render_folder(runs: Sequence[Summary], file: Path) -> str:
    """Return the page of all the runs in a folder, which links from `file` to their reports."""
    listed = RunList(runs)
    root = Path(os.path.commonpath([run.path.parent for run in runs]))
    names = {run.path: str(run.path.relative_to(root)) for run in runs}
    links = {
        path: quote(os.fsencode(os.path.relpath(Folder(path).report_file, file.parent)))
        for path in names
        if Folder(path).report_file.is_file()
    }
    curves: dict[str, dict[str, RunView]] = {}
    for ranking in listed.rankings[:_RANKINGS_WITH_CURVES]:
        for run in ranking.runs[:_CURVES]:
            assert run.scored_run
            with suppress(UserError):  # a damaged history costs only its curve
                curves.setdefault(ranking.name, {})[names[run.path]] = RunView(run.scored_run)
    context = {"listed": listed, "names": names, "links": links, "curves": curves}
    return _render("folder.html", root, keys_shown=_KEYS_SHOWN, **context)


def render_summary(path: Path, status: str) -> str:
    """Return a short HTML summary for a notebook cell, without scripts or styles."""
    folder = Folder(path)
    return _render(
        "summary.html",
        path,
        folder=folder,
        status=status,
        result=folder.read("result.json"),
        studies=load_studies(path),
        advice=advice_for(path) if folder.has_config and status == "complete" else [],
    )


def advice_for(path: Path) -> list[Advice]:
    if kind_of(path) == "run":
        return advice_for_run(RunView(path))
    return [advice for study in load_studies(path) for advice in advice_for_study(study)]


def is_report(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as content:
        return _GENERATOR_TAG in content.read(512)


def _comparison(paths: Sequence[Path]) -> str:
    root = Path(os.path.commonpath([path.parent for path in paths]))
    runs = {}
    for path in paths:
        is_local = with_urls(str(path)) == str(path)
        name = str(path.relative_to(root) if is_local else path)
        runs[name] = RunView(best_run(SweepFolder(path)).path if kind_of(path) == "sweep" else path)
    configs = [flatten(run.settings) for run in runs.values()]
    digests = {run.data["digest"] for run in runs.values()}
    values = {
        key: [formatting.format_exact(config[key]) if key in config else "" for config in configs]
        for key in sorted({key for config in configs for key in config})
    }
    # It is no difference that one run has no use for hparams on which the others agree.
    differences = {
        key: row
        for key, row in values.items()
        if len(set(row) - ({""} if key.startswith("hparams.") else set())) > 1
    }
    context = {
        "runs": runs,
        "ranked": {name: run for name, run in runs.items() if not run.trained_on_validation},
        "unranked": {name: run for name, run in runs.items() if run.trained_on_validation},
        "differences": differences,
        "has_one_data_set": len(digests) == 1,
    }
    return _render("comparison.html", Path(f"{len(runs)} runs"), **context)


def _render(template: str, path: Path, **context: object) -> str:
    is_in_sweep = path.name in ("best", "ensemble")
    name = "/".join(path.parts[-2:]) if is_in_sweep else Path(with_urls(str(path))).name
    return _templates().get_template(template).render(name=name, **context)


@cache
def _templates() -> jinja2.Environment:
    from plotly.offline import get_plotlyjs

    def make_printable(value: object) -> object:
        return formatting.printable(value) if type(value) is str else value

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        finalize=make_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    templates.filters |= {
        "number": formatting.format_number,
        "with_spread": formatting.with_spread,
        "duration": formatting.format_duration,
        "param": formatting.format_param,
        "value": formatting.format_exact,
        "short_keys": formatting.short_keys,
        "flat": flatten,
        "command": lambda words: shlex.join(map(with_urls, words)),
    }
    templates.globals.update(figures=figures, model_figures=model_figures, views=views)
    templates.globals.update(sweep_figures=sweep_figures)
    templates.globals.update(fields=run_fields, differing_keys=differing_keys)
    templates.globals.update(advice_for_run=advice_for_run, advice_for_study=advice_for_study)
    templates.globals["plotly_js"] = Markup(get_plotlyjs())
    return templates
