import asyncio
import json
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from tpuexp import Features
from tpuexp.deploy.serving import protocol
from tpuexp.deploy.serving.api_page import ApiPage

from browser import watched_page
from commands import finish, tpuexp, wait_until
from forks import forking
from samples import encoded, photo, save
from servers import PREDICT, b64, serving

pytestmark = pytest.mark.forks


@pytest.fixture(scope="module")
def server(table_run):
    with forking(), serving(table_run.run, "--max-body-mb", "0.5", "--max-queue", "100") as running:
        yield running


def error_of(server, body, status=400):
    found, answer = server.ask(PREDICT, body)
    assert found == status, answer
    return answer["error"]


def test_rows_columns_and_forms_all_match_predict(server, table_run):
    rows = table_run.instances
    table_run.is_matched_by(predictions := server.predict(rows))
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    outputs = server.ask("/v1/models/default/versions/1:predict", {"inputs": columns})[1]["outputs"]
    assert outputs == {key: [row[key] for row in predictions] for key in predictions[0]}
    form = [(name, None, str(value).encode()) for name, value in rows[3].items()]
    (uploaded,) = server.upload(form)[1]["predictions"]
    assert uploaded["probabilities"] == pytest.approx(predictions[3]["probabilities"], abs=1e-5)


def test_it_describes_itself(server):
    assert server.ask("/healthz")[0] == 200
    assert server.ask("/v1/models/default")[1]["model_version_status"][0]["state"] == "AVAILABLE"
    outputs = server.ask("/v1/models/default/metadata")[1]["metadata"]["outputs"]
    assert outputs["dear"]["probabilities_of"] == ["no", "yes"]
    assert "Net size (cm)" in json.dumps(server.ask("/openapi.json")[1]["paths"][PREDICT])
    assert "openapi.json" in server.ask("/docs")[1]
    status, answer = server.ask("/v1/models/other:predict", {})
    assert (status, PREDICT in answer["error"]) == (404, True)
    assert server.metric('tpuexp_requests_total{route="health",status="200"}') >= 1


def samples_of(server):
    families = text_string_to_metric_families(server.ask("/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return Counter({(s.name, *s.labels.values()): s.value for s in samples})


def test_metrics_count_requests_errors_time_and_batches(server, table_run):
    before = samples_of(server)
    assert ("tpuexp_errors_total", "server", "predict") in before
    server.predict(table_run.instances[:1] * 40)
    error_of(server, {"instances": [{}]})
    assert server.ask(PREDICT, b"", Content_Length="600000")[0] == 413
    for number in range(3):
        server.ask(f"/secret{number}")
    gained = samples_of(server) - before
    assert [gained["tpuexp_requests_total", "predict", s] for s in ("200", "400", "413")] == [1] * 3
    assert gained["tpuexp_errors_total", "client", "predict"] == 2
    assert gained["tpuexp_errors_total", "client", "other"] == 3 and "secret" not in str(gained)
    assert gained["tpuexp_request_seconds_count", "predict"] == 3
    assert (
        0 < gained[("tpuexp_model_seconds_sum",)] < gained["tpuexp_request_seconds_sum", "predict"]
    )
    assert [gained["tpuexp_batch_examples_bucket", le] for le in ("4.0", "8.0", "32.0")] == [
        0,
        1,
        2,
    ]


@pytest.mark.extras
def test_the_api_page_loads_nothing_else_and_sends_requests(server, table_run):
    def send(path):
        section = page.locator(f'section[data-url=".{path}"]')
        section.get_by_role("button").click()
        section.get_by_text(" ms").wait_for()
        status, _, body = section.locator("pre").text_content().partition("\n\n")
        assert status.startswith("200 OK"), body
        return json.loads(body)["predictions"]

    origin, row = f"http://127.0.0.1:{server.port}", table_run.instances[3]
    with watched_page() as (page, requests):
        page.goto(f"{origin}/docs")
        assert "dear" in send(PREDICT)[0]  # the example works as it stands
        for name in row.keys() - {"dear"}:
            page.get_by_label(name, exact=True).fill(str(row[name]))
        expected = pytest.approx(table_run.probabilities[3], abs=1e-4)
        assert send("/upload")[0]["probabilities"] == expected
    assert requests == [origin + path for path in ("/docs", PREDICT, "/upload")]


def test_a_column_name_stays_text_in_the_api_page():
    name = '"></textarea><script>alert(1)</script>'
    features = Features({name: SimpleNamespace(name="number", raw_type="number")}, {})
    bodies = {"/json": protocol.predict_body(features), "/form": protocol.upload_body(features)}
    app = FastAPI()
    for path, body in bodies.items():
        app.add_api_route(path, lambda: None, description="A route.", openapi_extra=body)
    html = asyncio.run(ApiPage(app.openapi(), features).docs()).body.decode()
    assert html.count("&lt;script&gt;") == 4 and "<script>alert" not in html


def test_the_error_for_a_bad_request_names_its_field(server, table_run):
    good = table_run.instances[3]
    for field, value in [
        ("Net size (cm)", "tall"),
        ("Net size (cm)", True),
        ("Net size (cm)", 10**400),
        ("colour", ["red"]),
        ("colour", "\ud800"),
        ("day", "2024-02-30"),
        ("tags", [{}]),
    ]:
        assert f"instances[1], field {field}" in error_of(
            server, {"instances": [good, good | {field: value}]}
        )
    misspelt = {key.replace("colour", "color"): value for key, value in good.items()}
    assert "field colour. Is color" in error_of(server, {"instances": [misspelt]})
    uneven = {name: [value] for name, value in good.items()} | {"day": []}
    assert "inputs.day" in error_of(server, {"inputs": uneven})
    for body in (b"{", b"\xff", b"[" * 100_000, [], {"instances": []}, {"instances": [3]}):
        error_of(server, body)
    assert "tpuexp predict" in server.upload([("file", "t.csv", b"a,b")])[1]["error"]
    assert server.ask("/upload", b"x", Content_Type="multipart/form-data")[0] == 400


def test_sizes_are_limited(server, table_run):
    assert "100" in error_of(server, {"instances": table_run.instances[:1] * 101}, 413)
    with closing(server.connect()) as declared:
        declared.request("POST", PREDICT, headers={"Content-Length": "600000"})
        assert declared.getresponse().status == 413
    with closing(server.connect()) as chunked:
        chunked.request("POST", PREDICT, iter([b" " * 100_100] * 5))
        assert chunked.getresponse().status == 413


def test_concurrent_requests_are_batched_and_each_gets_its_own_answer(server, table_run):
    def ask(number):
        row = table_run.instances[number % 12]
        return server.ask(PREDICT, {"instances": [row | ({"day": "x"} if number % 7 == 0 else {})]})

    before = [server.metric(f"tpuexp_batch_examples_{part}") for part in ("sum", "count")]
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(ask, range(240)))
    for number, (status, answer) in enumerate(answers):
        assert status == (200 if number % 7 else 400)
        if status == 200:
            wanted = table_run.probabilities[number % 12].tolist()
            assert answer["predictions"][0]["probabilities"] == pytest.approx(wanted, abs=1e-4)
    examples, batches = (server.metric(f"tpuexp_batch_examples_{p}") for p in ("sum", "count"))
    assert examples - before[0] > batches - before[1]


def test_a_request_that_fails_in_its_batch_fails_alone_and_a_full_queue_refuses(table_run):
    from tpuexp.deploy.serving.batching import Batcher
    from tpuexp.deploy.serving.middleware import Metrics
    from tpuexp.deploy.serving.protocol import RequestError
    from tpuexp.deploy.serving.service import ParsedExample, service_loader

    service, metrics = service_loader(str(table_run.run), "auto", 32)(), Metrics()
    batcher = Batcher(service, 3, metrics)
    first, second = service.parse(table_run.instances[:2], ["first", "second"])
    bad = ParsedExample("bad", first.values | {"day": "never"})

    async def together():
        asked = (batcher.predict([example]) for example in (first, bad, second))
        return await asyncio.gather(*asked, return_exceptions=True)

    (one,), error, (other,) = asyncio.run(together())
    assert metrics.registry.get_sample_value("tpuexp_batch_examples_count") == 1
    assert "bad, field day" in str(error)
    for answer, wanted in zip((one, other), table_run.probabilities, strict=False):
        assert answer["probabilities"] == pytest.approx(wanted.tolist(), abs=1e-4)
    with batcher.reserve(2), pytest.raises(RequestError) as full, batcher.reserve(2):
        pass
    assert full.value.status == 503
    with batcher.reserve(3):
        assert metrics.registry.get_sample_value("tpuexp_waiting_examples") == 3


@pytest.mark.slow
def test_photos_come_as_content_and_never_by_path_or_url(image_run, tmp_path):
    save(file := tmp_path / "red.jpg", photo("red"))
    with serving(image_run.run) as server, socket.create_server(("127.0.0.1", 0)) as bait:
        image_run.is_matched_by(server.predict(image_run.instances))
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/red.jpg"
        for value in (
            str(file),
            f"file://{file}",
            url,
            b64(str(file).encode()),
            {"b64": "!"},
            None,
        ):
            assert "field image" in error_of(server, {"instances": [{"image": value}]})
        assert server.upload([("image", None, str(file).encode())])[0] == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
        parts = [("any", f"{colour}.png", encoded(photo(colour))) for colour in ("green", "blue")]
        rows = server.upload(parts)[1]["predictions"]
        assert [(row["file"], row["label"]) for row in rows] == [
            ("green.png", "green"),
            ("blue.png", "blue"),
        ]
        assert "notes.txt" in server.upload([*parts, ("any", "notes.txt", b"hello")])[1]["error"]
        assert server.predict([[[[210, 40, 40]] * 9] * 9])[0]["label"] == "red"


@pytest.mark.slow
@pytest.mark.forks(False)
def test_it_asks_for_its_token_and_drains_on_sigterm(text_run):
    def is_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with serving(text_run.run, "--name", "reviews", "--token", "s3cret") as server:
        path, body = "/v1/models/reviews:predict", json.dumps({"instances": text_run.instances})
        for route, content in ((path, body.encode()), ("/metrics", None), ("/upload", b"")):
            assert server.ask(route, content)[0] == 401
            assert server.ask(route, content, Authorization="Bearer wrong")[0] == 401
        assert server.ask("/healthz")[0] == 200
        headers = {"Authorization": "Bearer s3cret", "Content-Length": str(len(body))}
        with closing(server.connect()) as slow:
            slow.request("POST", path, body[:10], headers)
            server.ask("/healthz")  # by its answer, the first request has been taken
            server.process.send_signal(signal.SIGTERM)
            wait_until(is_closed)
            slow.send(body[10:].encode())
            text_run.is_matched_by(json.load(slow.getresponse())["predictions"])
        assert "Stopped" in finish(server.process).succeeded().out


def test_usage_errors_come_before_anything_is_loaded(server, table_run, tmp_path):
    tpuexp("serve", table_run.run, "--port", server.port).refused("in use", "--port")
    tpuexp("serve", table_run.run, "--name", "a/b").refused("--name")
    tpuexp("serve", table_run.run, "--token", "").refused("token")
    tpuexp("serve", "nothing").refused("does not exist")
    tpuexp("serve", tmp_path).refused("neither a run")
