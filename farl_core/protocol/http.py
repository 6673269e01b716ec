"""JSON calls to an OpenAI-compatible server, with retries."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests

from farl_core.errors import FarlError

_WORTH_RETRYING = {408, 409, 429, 500, 502, 503, 504}


class Refused(FarlError):
    """The server answered, with an error that a retry will not cure."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Server:
    """`url` is the API's root, such as http://localhost:8000/v1. `headers` may hold a key."""

    url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    attempts: int = 5
    timeout: float = 3600
    verify: bool | str = True

    def __post_init__(self) -> None:
        if urlsplit(self.url).scheme not in ("http", "https"):
            raise FarlError(f"{self.url!r} is not a URL. Give one like http://localhost:8000/v1.")

    @property
    def address(self) -> str:
        """The URL without any password in it, fit for messages and saved files."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def call(self, path: str, payload: Mapping[str, Any] | None = None) -> requests.Response:
        """POST the payload, or GET without one."""
        for attempt in range(self.attempts):
            time.sleep(min(2**attempt // 2, 30))
            try:
                response = requests.request(
                    "GET" if payload is None else "POST",
                    f"{self.url.rstrip('/')}/{path}",
                    json=payload,
                    headers=dict(self.headers),
                    timeout=(10, self.timeout),
                    verify=self.verify,
                )
            except requests.RequestException as error:
                failure = type(error).__name__
                continue
            if response.ok:
                return response
            failure = f"HTTP {response.status_code}: {response.text[:500]}"
            if response.status_code not in _WORTH_RETRYING:
                raise Refused(f"{self.address} refused a request. {failure}", response.status_code)
        raise FarlError(
            f"{self.address} failed {self.attempts} times ({failure}), and a failed request is "
            "never scored. Check that the server is up, then run the same command again."
        )
