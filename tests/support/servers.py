"""A real `tpuexp serve` process, and plain HTTP to it."""

import base64
import http.client
import json
import re
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from commands import start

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
