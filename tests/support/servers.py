"""Servers on loopback: a real `tpuexp serve` with plain HTTP to it, and a GCS emulator."""

import base64
import http.client
import json
import re
import sys
import urllib.request
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from commands import start, wait_until
from samples import free_port

PREDICT = "/v1/models/default:predict"


@dataclass
class Server:
    process: Popen
    port: int

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def ask(self, path, body=None, **headers):
        """The status, and the answer as JSON if it is that."""
        if not (body is None or isinstance(body, bytes)):
            body = json.dumps(body).encode()
        with closing(self.connect()) as connection:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request("GET" if body is None else "POST", path, body, named)
            answer = connection.getresponse()
            text = answer.read().decode()
        is_json = answer.getheader("content-type") == "application/json"
        return answer.status, json.loads(text) if is_json else text

    def predict(self, instances):
        status, answer = self.ask(PREDICT, {"instances": instances})
        assert status == 200, answer
        return answer["predictions"]

    def upload(self, parts):
        """Each part is a field, a file name or None, and bytes."""
        body = b""
        for field, file, content in parts:
            named = f'name="{field}"' + (f'; filename="{file}"' if file else "")
            head = f"--edge\r\nContent-Disposition: form-data; {named}\r\n\r\n"
            body += head.encode() + content + b"\r\n"
        kind = "multipart/form-data; boundary=edge"
        return self.ask("/upload", body + b"--edge--\r\n", Content_Type=kind)

    def metric(self, name):
        return float(re.search(rf"^{re.escape(name)} (.*)", self.ask("/metrics")[1], re.M)[1])


@contextmanager
def serving(model, *options):
    process = start("serve", model, "--port", "0", *options)
    try:
        ready = (re.search(r"Ready.*127\.0\.0\.1:(\d+)", line) for line in process.stdout)
        match = next(filter(None, ready), None)
        assert match, process.stderr.read()
        yield Server(process, int(match[1]))
    finally:
        process.kill()
        process.communicate()


def b64(file):
    content = file if isinstance(file, bytes) else Path(file).read_bytes()
    return {"b64": base64.b64encode(content).decode()}


@contextmanager
def gcs_emulator():
    """Yield its address, and the variables with which gcsfs uses it and seeks no credentials."""
    port = free_port()
    host = f"http://127.0.0.1:{port}"
    variables = {
        "STORAGE_EMULATOR_HOST": host,
        "FSSPEC_GS": '{"token": "anon"}',
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
    }
    serve = ["start", "--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=b"]
    with Popen([sys.executable, "-m", "gcp_storage_emulator", *serve]) as server:
        try:
            wait_until(lambda: gcs_objects(host) is not None, server)
            yield host, variables
        finally:
            server.kill()


def gcs_objects(host):
    with suppress(OSError), urllib.request.urlopen(f"{host}/storage/v1/b/b/o") as answer:
        return [item["name"] for item in json.load(answer)["items"]]
    return None
