"""HTTP to a Prunery server, with its refusals as our errors and patience for a restart."""

import hashlib
import io
import json
import time
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import httpx
from httpx_sse import connect_sse
from tenacity import Retrying, retry_if_exception_type, wait_exponential

from prunery.errors import InputError, PruneryError, ServerError

T = TypeVar("T")

# How long a server that has answered before may stay away, as it does while restarting.
PATIENCE_SECONDS = 300.0
TIMEOUT = httpx.Timeout(120, connect=10)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PASSING_STATUSES = (502, 503, 504)


class _Unavailable(Exception):
    """A failure that may pass."""


_PASSING_ERRORS = (httpx.TransportError, _Unavailable)


class Connection:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = url.rstrip("/") if "://" in url else f"http://{url}".rstrip("/")
        try:
            parsed = httpx.URL(self.url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise InputError("bad_url", f"{url!r} is not a server's address.", "Write it like http://127.0.0.1:8000.")
        token = token and token.strip()
        if token and not (token.isascii() and token.isprintable()):
            raise InputError("bad_token", "The token holds characters that no token has.", "Copy it again.")
        self._http = httpx.Client(
            base_url=f"{self.url}/api/v1",
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=TIMEOUT,
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=parsed.host not in _LOOPBACK,
        )
        self._has_answered = False

    def close(self) -> None:
        self._http.close()

    def request(self, method: str, path: str, *, repeatable: bool = True, **options: Any) -> Any:
        return self._patiently(lambda: self._json(self._http.request(method, path, **options)), repeatable)

    def items(self, path: str, **params: Any) -> Iterator[Any]:
        """Every item of a paged list."""
        params = {name: value for name, value in params.items() if value is not None}
        while True:
            page = self.request("GET", path, params=params)
            yield from page["items"]
            if page["next"] is None:
                return
            params["cursor"] = page["next"]

    def upload(self, path: str, file: Path, on_progress: Callable[[int], None]) -> Any:
        def send() -> Any:
            with _ReportingFile(file, on_progress) as content:
                return self._json(self._http.post(path, files={"file": (file.name, content)}))

        return self._patiently(send)

    def download(self, path: str, file: Path) -> str:
        """Returns the SHA-256 of what was written."""

        def receive() -> str:
            digest = hashlib.sha256()
            with self._http.stream("GET", path) as response, file.open("wb") as target:
                self._check(response)
                for chunk in response.iter_bytes():
                    digest.update(chunk)
                    target.write(chunk)
            return digest.hexdigest()

        return self._patiently(receive)

    def follow(self, path: str, on_event: Callable[[str, Any], None]) -> None:
        """Pass on server-sent events until one is named `end`, resuming where a broken stream stopped."""
        headers: dict[str, str] = {}

        def listen() -> bool:
            heard = False
            try:
                with connect_sse(self._http, "GET", path, headers=dict(headers)) as source:
                    self._check(source.response)
                    for event in filter(attrgetter("data"), source.iter_sse()):
                        heard = True
                        if event.id:
                            headers["Last-Event-ID"] = event.id
                        if event.event == "end":
                            return True
                        on_event(event.event, event.json())
            except httpx.TransportError:
                if not heard:
                    raise
            if not heard:
                raise _Unavailable("the stream of events was empty")
            return False

        while not self._patiently(listen):
            time.sleep(0.2)

    def _patiently(self, attempt: Callable[[], T], repeatable: bool = True) -> T:
        retrying = Retrying(
            retry=retry_if_exception_type(_PASSING_ERRORS),
            stop=lambda tries: not (repeatable and self._has_answered) or tries.idle_for > PATIENCE_SECONDS,
            wait=wait_exponential(multiplier=0.2, max=3),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except _PASSING_ERRORS as error:
            raise ServerError(
                "server_unreachable",
                f"The server at {self.url} does not answer: {error or type(error).__name__}.",
                "Check the address, and that `prunery serve` is running there. Jobs survive a restart.",
            ) from error

    def _json(self, response: httpx.Response) -> Any:
        self._check(response)
        try:
            return None if response.status_code == httpx.codes.NO_CONTENT else response.json()
        except ValueError:
            raise self._not_prunery(response) from None

    def _check(self, response: httpx.Response) -> None:
        if response.status_code in _PASSING_STATUSES:
            raise _Unavailable(f"HTTP {response.status_code}")
        self._has_answered = True
        if response.is_success:
            return
        try:
            problem = json.loads(response.read())
            cause = problem["code"], problem["detail"], problem["remedy"]
        except (ValueError, KeyError, TypeError):
            raise self._not_prunery(response) from None
        is_input = response.is_client_error and response.status_code != httpx.codes.TOO_MANY_REQUESTS
        raise (InputError if is_input else ServerError)(*cause)

    def _not_prunery(self, response: httpx.Response) -> PruneryError:
        return ServerError(
            "unexpected_response",
            f"{self.url} answered with HTTP {response.status_code}, and not as a Prunery server does.",
            "Check the address, and any proxy in between.",
        )


class _ReportingFile(io.FileIO):
    def __init__(self, path: Path, on_progress: Callable[[int], None]) -> None:
        super().__init__(path)
        self._on_progress = on_progress

    def read(self, size: int | None = -1, /) -> bytes:
        chunk = super().read(size)
        self._on_progress(self.tell())
        return chunk
