"""JSON calls to an OpenAI-compatible server, with retries."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from threading import Event
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import requests
from pydantic import BaseModel, ValidationError
from requests.adapters import HTTPAdapter
from urllib3 import Retry
from urllib3.exceptions import MaxRetryError

from farl_core.errors import FarlError

T = TypeVar("T", bound=BaseModel)

_WORTH_RETRYING = (408, 409, 429, 500, 502, 503, 504)
# With the waits between them, these take five minutes.
_PATIENT_RETRIES = 14


class Refused(FarlError):
    """The server answered, with an error that a retry will not fix."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Server:
    """`url` is the API's root, such as http://localhost:8000/v1. It or `headers` may hold a key.

    A mistyped address fails within seconds, after its `attempts`. Once a server has answered, its
    rate limits and outages are waited out, unless only one attempt is wanted.
    """

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    attempts: int = 5
    timeout: float = 3600
    verify: bool | str = True
    _has_answered: Event = field(default_factory=Event, init=False, repr=False, compare=False)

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
        is_patient = self._has_answered.is_set() and self.attempts > 1
        retry = Retry(
            total=self.attempts - 1 + _PATIENT_RETRIES * is_patient,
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
                    attempts = None if is_patient else self.attempts
                    raise self._failure(type(cause.reason).__name__, attempts) from None
            raise self._failure(type(error).__name__, attempts=1) from None
        if response.ok:
            self._has_answered.set()
            return response
        reason = f"HTTP {response.status_code}: {self._without_secrets(response.text)[:500]}"
        if response.status_code in _WORTH_RETRYING:
            raise self._failure(reason, len(response.raw.retries.history) + 1)
        raise Refused(f"{self.address} refused a request. {reason}", response.status_code)

    def read(self, kind: type[T], path: str, payload: Mapping[str, Any] | None = None) -> T:
        """A call whose reply must be JSON of this kind."""
        response = self.call(path, payload)
        try:
            return kind.model_validate_json(response.content)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "the body"
            raise FarlError(
                f"{self.address} did not answer like an OpenAI-compatible API ({where}: "
                f"{problem['msg']}), and such a reply is never scored. Check that the URL ends in "
                "/v1 and see the server's log, then run the same command again."
            ) from None

    def _failure(self, reason: str, attempts: int | None) -> FarlError:
        times = {None: " for minutes", 1: ""}.get(attempts, f" {attempts} times")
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
