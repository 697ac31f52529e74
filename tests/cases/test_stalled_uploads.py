"""Uploads that never finish must not shut out other clients."""

import json
import select
import time
from contextlib import ExitStack, closing

import pytest

from commands import QUICK, tpuexp
from servers import PREDICT, serving

pytestmark = [pytest.mark.slow, pytest.mark.forks]

LIMIT = 200_000


def test_stalled_and_trickling_bodies_time_out_while_others_are_answered():
    tpuexp(*QUICK, "out=run").succeeded()
    body = json.dumps({"instances": [[[0] * 8] * 8]}).encode()
    with serving("run", "--max-body-mb", LIMIT / 1e6) as server, ExitStack() as stack:
        uploads = [stack.enter_context(closing(server.connect())) for _ in range(64)]
        for upload in uploads:
            upload.request("POST", PREDICT, b" " * (LIMIT - 100), {"Content-Length": str(LIMIT)})
        time.sleep(1)
        assert server.ask(PREDICT, body.ljust(20_000))[0] == 200
        assert server.ask(PREDICT, body.ljust(LIMIT))[0] == 503

        uploads.pop().close()
        # One sends a byte now and then, and an honest one takes longer than the deadline.
        trickling, slow = uploads[0], stack.enter_context(closing(server.connect()))
        slow.request("POST", PREDICT, b"", {"Content-Length": str(12 * 15_000 + len(body))})
        for _ in range(12):
            if not select.select([trickling.sock], [], [], 0)[0]:
                trickling.send(b" ")
            slow.send(b" " * 15_000)
            time.sleep(1)
        slow.send(body)
        assert slow.getresponse().status == 200
        assert len(select.select([upload.sock for upload in uploads], [], [], 0)[0]) == 63
        assert {upload.getresponse().status for upload in uploads} == {408}
        assert server.ask(PREDICT, body.ljust(LIMIT))[0] == 200
