"""JSON calls to an OpenAI-compatible server, with retries."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import MaxRetryError

from farl_core.errors import FarlError

_WORTH_RETRYING = (408, 409, 429, 500, 502, 503, 504)
# With the waits between them, these take five minutes.
_RETRIES_UNDER_A_RATE_LIMIT = 14


class Refused(FarlError):
    """The server answered, with an error that a retry will not cure."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _PatientRetry(Retry):
    """A rate limit passes by itself, so waiting for it uses up none of the attempts."""

    def increment(self, *args: Any, **kwargs: Any) -> Any:
        limited = getattr(kwargs.get("response"), "status", None) == 429
        spared = limited and len(self.history) < _RETRIES_UNDER_A_RATE_LIMIT
        return Retry.increment(self.new(total=(self.total or 0) + spared), *args, **kwargs)


@dataclass(frozen=True)
class Server:
    """`url` is the API's root, such as http://localhost:8000/v1. It or `headers` may hold a key."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    attempts: int = 5
    timeout: float = 3600
    verify: bool | str = True

    def __post_init__(self) -> None:
        if urlsplit(self.url).scheme not in ("http", "https"):
            shown = self.url.rpartition("@")[2]
            raise FarlError(f"{shown!r} is not a URL. Give one like http://localhost:8000/v1.")

    @property
    def address(self) -> str:
        """The URL without any password in it, fit for messages and saved files."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def call(self, path: str, payload: Mapping[str, Any] | None = None) -> requests.Response:
        """POST the payload, or GET without one. A retry waits as long as Retry-After asks."""
        retry = _PatientRetry(
            total=self.attempts - 1,
            allowed_methods=("GET", "POST"),
            status_forcelist=_WORTH_RETRYING,
            backoff_factor=1,
            backoff_max=30,
            raise_on_status=False,
        )
        try:
            with requests.Session() as session:  # One a call, since threads cannot share one.
                for scheme in ("http://", "https://"):
                    session.mount(scheme, HTTPAdapter(max_retries=retry))
                response = session.request(
                    "GET" if payload is None else "POST",
                    f"{self.url.rstrip('/')}/{path}",
                    json=payload,
                    headers=dict(self.headers),
                    timeout=(10, self.timeout),
                    verify=self.verify,
                )
        except requests.RequestException as error:
            # The error's own text may quote the URL or a header, so only its kind is shown.
            for cause in error.args:
                if isinstance(cause, MaxRetryError):
                    raise self._failure(type(cause.reason).__name__, self.attempts) from None
            raise self._failure(type(error).__name__, attempts=1) from None
        if response.ok:
            return response
        reason = f"HTTP {response.status_code}: {self._without_secrets(response.text)[:500]}"
        if response.status_code in _WORTH_RETRYING:
            raise self._failure(reason, len(response.raw.retries.history) + 1)
        raise Refused(f"{self.address} refused a request. {reason}", response.status_code)

    def _failure(self, reason: str, attempts: int) -> FarlError:
        times = f" {attempts} times" if attempts > 1 else ""
        return FarlError(
            f"{self.address} failed{times} ({reason}), and a failed request is never scored. "
            "Check that the server is up, then run the same command again."
        )

    def _without_secrets(self, text: str) -> str:
        """Some servers quote the key that they refuse."""
        keys = (value.rpartition(" ")[2] for value in self.headers.values())
        for secret in filter(None, (*keys, unquote(urlsplit(self.url).password or ""))):
            text = text.replace(secret, "***")
        return text
