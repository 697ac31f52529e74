"""Whatever a page links to or names must exist: pages, files, modules, keys and flags."""

import pkgutil
import re

import pytest

from commands import ROOT
from pages import PAGES, prose
from public_names import public_names

SOURCE_PATH = re.compile(
    r"(?<![\w./~-])(?:tpuexp|registry|tests|benchmarks|recipes|examples|docs|\.ci)/[\w./*-]*"
)
PYTHON_NAME = re.compile(r"(?<![\w./\"])tpuexp(?:\.\w+)+")
CONFIG_KEY = re.compile(r"(?<![\w./-])(?:problem|model|hparams|trainer|search)\.[a-z]\w*")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*(?![\w.-])")

# These look like Python names or config keys, but are files or an entry point group.
LOOKALIKES = {"tpuexp.plugins", "model.keras", "model.safetensors", "model.tflite", "search.yaml"}
LOOKALIKES |= {"tpuexp.schema.json"}
LOOKALIKES |= {"tpuexp.state", "tpuexp.best_trial", "tpuexp.now.search.trials"}  # tags in MLflow

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def names():
    return public_names()


def text_of(page):
    return page.read_text(encoding="utf-8")


def links_in(page):
    """The path and the anchor of each link within the repository."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target.partition("#")[::2] for target in targets if "://" not in target]


def anchors_in(page):
    """The anchors that GitHub makes from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_and_anchor_resolves(page):
    for path, anchor in links_in(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_in(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / path for path, _ in links_in(readme)}


@each_page
def test_every_source_path_exists(page):
    paths = SOURCE_PATH.findall(text_of(page))
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("./")))] == []


@each_page
def test_every_module_and_python_name_exists(page):
    for name in set(PYTHON_NAME.findall(text_of(page))) - LOOKALIKES:
        pkgutil.resolve_name(name)


def test_every_config_key_exists(names):
    known = set(LOOKALIKES)
    for line in names:
        match line.split():
            case ["key", key]:
                known.update(CONFIG_KEY.findall(key))
            case ["key", entry, key]:
                known.update(CONFIG_KEY.findall(f"{entry.partition('=')[0]}.{key}"))
    # The page on plugins adds keys of its own.
    pages = [page for page in PAGES if page.name != "plugins.md"]
    named = {(page.name, key) for page in pages for key in CONFIG_KEY.findall(text_of(page))}
    assert {(page, key) for page, key in named if key not in known} == set()


def test_every_flag_of_a_tpuexp_command_exists(names):
    known = {line.split()[-1] for line in names if line.startswith("command ")}
    for page in PAGES:
        text = text_of(page).replace("\\\n", "")
        commands = re.findall(r"(?:^|[`!])tpuexp [^`\n]*", text, re.MULTILINE)
        assert set(FLAG.findall(" ".join(commands))) <= known, page.name
