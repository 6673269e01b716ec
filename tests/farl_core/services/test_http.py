"""Retries, failures and secrets, against a local server that follows a script."""

import json
import threading
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from farl_core import FarlError
from farl_core.services.http import Refused, Server

HANG_UP = None
OK = (200, {}, '{"ok": true}')
BUSY = (503, {}, "busy")


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr("time.sleep", seconds.append)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return seconds


@contextmanager
def serving(*replies):
    """Gives the server's URL, and the list of the requests that it has had."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            requests.append((self.command, self.path, json.loads(body or "null")))
            if (reply := replies[len(requests) - 1]) is HANG_UP:
                return
            status, headers, text = reply
            self.send_response(status)
            for name, value in ({"Content-Length": len(text)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

        do_GET = do_POST = answer

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", requests
        finally:
            server.shutdown()


@pytest.mark.parametrize(("method", "payload"), [("POST", {"n": 1}), ("POST", {}), ("GET", None)])
def test_a_request_is_repeated_whole_with_growing_waits(waits, method, payload):
    with serving(BUSY, HANG_UP, (500, {}, ""), OK) as (url, requests):
        assert Server(url).call("path", payload).json() == {"ok": True}
    assert requests == [(method, "/v1/path", payload)] * 4
    assert waits == [2, 4]


def test_a_retry_waits_as_long_as_the_server_asks(waits):
    with serving((429, {"Retry-After": 47}, ""), OK) as (url, _):
        assert Server(url).call("path", {}).ok
    assert waits == [47]


@pytest.mark.parametrize("fault", [BUSY, HANG_UP, (429, {}, "slow down")])
def test_a_server_that_has_answered_is_waited_for_but_not_for_ever(waits, fault):
    with serving(OK, *[fault] * 14, OK, *[fault] * 16) as (url, requests):
        server = Server(url, attempts=2)
        assert all(server.call("path", {}).ok for _ in range(2))
        assert sum(waits) >= 300
        with pytest.raises(FarlError, match="never scored"):
            server.call("path", {})
    assert len(requests) == 32


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([BUSY] * 3, r"failed 3 times \(HTTP 503: busy\)"),
        ([HANG_UP] * 3, r"failed 3 times \(ProtocolError\)"),
        ([BUSY], r"failed \(HTTP 503: busy\)"),
    ],
)
def test_the_last_attempt_raises(replies, message):
    with serving(*replies) as (url, requests), pytest.raises(FarlError, match=message) as failure:
        Server(url, attempts=len(replies)).call("path", {})
    assert len(requests) == len(replies)
    assert not isinstance(failure.value, Refused)


def test_half_a_reply_is_never_returned():
    half = (200, {"Content-Length": 99}, '{"ok"')
    with serving(half) as (url, _), pytest.raises(FarlError, match="never scored"):
        Server(url).call("path", {})


def test_a_refusal_is_not_retried():
    with serving((404, {}, "no route")) as (url, requests), pytest.raises(Refused) as refusal:
        Server(url).call("path", {})
    assert (refusal.value.status, len(requests)) == (404, 1)
    assert "no route" in str(refusal.value)


@pytest.mark.parametrize("reply", [(401, {}, "bad: sk-123, open sesame"), HANG_UP])
def test_no_password_or_key_is_shown(reply):
    with serving(reply) as (url, _):
        with_password = url.replace("//", "//me:open%20sesame@")
        server = Server(with_password, {"Authorization": "Bearer sk-123"}, attempts=1)
        with pytest.raises(FarlError, match=url) as failure:
            server.call("path", {})
    shown = "".join(traceback.format_exception(failure.value)) + repr(server)
    assert "sesame" not in shown
    assert "sk-123" not in shown


def test_a_mistyped_url_is_refused_without_its_password():
    with pytest.raises(FarlError, match=r"^'host/v1' is not a URL"):
        Server("me:sesame@host/v1")
