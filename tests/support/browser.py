"""Opens pages in headless Chromium, which `TPUEXP_TEST_CHROMIUM` or the PATH gives."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
QUIET += ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def watched_page(scheme="light"):
    """A new page, which must log no error, and the addresses that it has asked for."""
    from playwright.sync_api import sync_playwright

    program = os.environ.get("TPUEXP_TEST_CHROMIUM") or shutil.which("chromium")
    assert program, "These tests need chromium on the PATH."
    complaints, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=QUIET)
        page = browser.new_page(color_scheme=scheme)
        page.on("console", lambda m: m.type == "error" and complaints.append(m.text))
        page.on("pageerror", complaints.append)
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        yield page, requests
        browser.close()
    assert complaints == []


@contextmanager
def opened(file, scheme="light"):
    """The page once it is drawn. It must make no request and log no error."""
    assert Path(file).stat().st_size < 10_000_000
    address = Path(file).absolute().as_uri()
    with watched_page(scheme) as (page, requests):
        page.goto(address)
        page.wait_for_selector("html[data-drawn]", timeout=120_000)
        marks = page.eval_on_selector_all(
            ".plot",
            "plots => plots.map(p => p.querySelectorAll('.point, .js-line, .hm image').length)",
        )
        assert marks and all(marks), marks
        yield page
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [address]


def cells(page, table):
    """Each row of the body: a number's exact value, and otherwise the text."""
    read = "rows => rows.map(r => [...r.cells].map(c => c.dataset.value ?? c.textContent.trim()))"
    return page.eval_on_selector_all(f"{table} tbody tr", read)


def traces(page):
    """Of every plot, with the titles of its axes."""
    return page.eval_on_selector_all(
        ".plot",
        """plots => plots.flatMap(p => p.data.map(trace => ({
            name: trace.name ?? trace.type, x: trace.x, y: trace.y,
            axes: [p.layout.xaxis.title.text, p.layout.yaxis.title.text],
        })))""",
    )
