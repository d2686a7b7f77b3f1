"""Authentication and permissions, as middleware, so that no route can be left unprotected."""

import hmac
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qs, quote

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from sqlalchemy.orm import Session
from starlette.types import ASGIApp, Receive, Scope, Send

from service import tokens
from service.api.devices import DEVICES_PATH, TIMER_PATH
from service.api.one_time import OneTimeSecrets
from service.api.peers import is_another_user
from service.api.problems import problem_for
from service.dashboard.login import address_of, local_address, login_url
from service.refusals import Refusal
from service.route_parameters import BackendDep
from service.settings import is_loopback
from service.state.backend import Backend
from service.state.database import OUTAGES
from service.state.tables import TokenRow

LOGIN_COOKIE = "prunery_login"
CSRF_COOKIE = "prunery_csrf"
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
router = APIRouter(include_in_schema=False)


@dataclass(frozen=True)
class Access:
    name: str | None = None
    """The token's name; None for a request that needs no token."""
    read_only: bool = False
    find_token: Callable[[Session], TokenRow | None] | None = field(default=None, repr=False)
    is_timer: bool = False

    def has_lapsed(self, db: Session) -> bool:
        """Whether the token has been revoked, or the login has ended, since the request began."""
        return self.find_token is not None and self.find_token(db) is None


class AccessGate:
    def __init__(self, app: ASGIApp, backend: Backend, one_time: OneTimeSecrets | None) -> None:
        self._app = app
        self._backend = backend
        self._one_time = one_time

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] == "http":
            request = Request(scope)
            try:
                request.state.access = await self._admit(request)
            except (Refusal, *OUTAGES) as error:
                login = isinstance(error, Refusal) and error.status == 401 and self._way_to_log_in(request)
                answer = login or problem_for(error, self._backend.database)
        await answer(scope, receive, send)

    def _way_to_log_in(self, request: Request) -> Response | None:
        if not _is_page(request):
            return None
        if self._one_time and self._one_time.use_link(request.query_params.get("key", "")):
            return _logged_in(request, self._one_time.login, local_address(quote(request.scope["path"])))
        if self._one_time and "text/html" not in request.headers.get("accept", ""):
            return None
        return RedirectResponse(login_url(address_of(request)), 303)

    async def _admit(self, request: Request) -> Access:
        _check_origin(request)
        if not (self._one_time or self._backend.settings.needs_token) and _is_from_our_user(request):
            _check_host(request)
            return Access()
        path = request.scope["path"]
        if path in ("/login", TIMER_PATH) or path.startswith("/static/") or (path == "/healthz" and not self._one_time):
            return Access(read_only=True)
        access = await run_in_threadpool(self._identify, request)
        if access.is_timer and not f"{path}/".startswith(f"{DEVICES_PATH}/{access.name}/"):
            detail = f"The token {access.name!r} allows only timing, as the device of that name."
            raise Refusal(
                403, "timer_only", detail, f"Start the timer with --name {access.name}, or use another token."
            )
        is_reading = request.method in SAFE_METHODS and not path.startswith(f"{DEVICES_PATH}/")
        if access.read_only and not is_reading and path != "/logout":
            raise Refusal(403, "read_only", f"The token {access.name!r} may only read.", "Use a read-write token.")
        return access

    def _identify(self, request: Request) -> Access:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        login = None if scheme.lower() == "bearer" else request.cookies.get(LOGIN_COOKIE, "")

        def find_token(db: Session) -> TokenRow | None:
            return tokens.token_by_secret(db, secret.strip()) if login is None else tokens.token_by_login(db, login)

        if self._one_time and self._one_time.admit(secret.strip(), login):
            access = Access("one-time")
        else:
            access = self._stored_access(find_token)
        if login and request.method not in SAFE_METHODS:
            given = request.headers.get("x-csrf-token", "")
            if not hmac.compare_digest(given.encode(), _csrf_token(login).encode()):
                raise Refusal(403, "csrf_failed", "The X-CSRF-Token header is missing or wrong.", "Reload the page.")
        return access

    def _stored_access(self, find_token: Callable[[Session], TokenRow | None]) -> Access:
        with self._backend.database.read() as db:
            token = find_token(db)
        if token is None:
            remedy = "Make one on the server with `prunery token create NAME`; send it as `Authorization: Bearer ...`."
            raise Refusal(401, "token_required", "This server needs a valid token.", remedy)
        return Access(token.name, token.read_only, find_token, token.timer)


@router.post("/login")
async def log_in(request: Request, backend: BackendDep) -> Response:
    form = parse_qs((await request.body()).decode(errors="replace"))
    secret, wanted = form.get("token", [""])[0], local_address(form.get("next", ["/"])[0])
    login = await run_in_threadpool(_start_login, backend, secret.strip())
    if login is None:
        return RedirectResponse(login_url(wanted, failed=True), 303)
    return _logged_in(request, login, wanted)


def _logged_in(request: Request, login: str, wanted: str) -> Response:
    response = RedirectResponse(wanted, 303)
    secure = request.scope["scheme"] == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(LOGIN_COOKIE, login, tokens.LOGIN_SECONDS, secure=secure, httponly=True)
    response.set_cookie(CSRF_COOKIE, _csrf_token(login), tokens.LOGIN_SECONDS, secure=secure)
    return response


@router.post("/logout", status_code=204)
def log_out(request: Request, response: Response, backend: BackendDep) -> None:
    login = request.cookies.get(LOGIN_COOKIE, "")
    if one_time := request.app.state.one_time:
        one_time.end_login(login)
    with backend.database.even_if_full(), backend.database.write() as db:
        tokens.end_login(db, login)
    response.delete_cookie(LOGIN_COOKIE)
    response.delete_cookie(CSRF_COOKIE)


def _start_login(backend: Backend, secret: str) -> str | None:
    with backend.database.even_if_full(), backend.database.write() as db:
        token = tokens.token_by_secret(db, secret)
        return tokens.start_login(db, token) if token and not token.timer else None


def _csrf_token(login: str) -> str:
    return tokens.digest(f"csrf {login}")


def _is_page(request: Request) -> bool:
    path = request.scope["path"]
    return request.method == "GET" and not path.startswith("/api/") and path not in ("/metrics", "/openapi.json")


def _is_from_our_user(request: Request) -> bool:
    """Loopback is open to all of a machine's users, and through a proxy to anyone."""
    is_proxied = any(header in request.headers for header in _PROXY_HEADERS)
    return not is_proxied and not is_another_user(request.scope["client"], request.scope["server"])


def _check_host(request: Request) -> None:
    """Stops DNS rebinding: a site can resolve its name to 127.0.0.1, but the Host header still gives that name."""
    host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
    if not is_loopback(host):
        remedy = (
            "Use 127.0.0.1 or localhost. Behind a proxy, have it set X-Forwarded-For, or set PRUNERY_REQUIRE_TOKEN=1."
        )
        raise Refusal(403, "foreign_host", f"This server does not answer to the name {host!r}.", remedy)


def _check_origin(request: Request) -> None:
    origin, host = request.headers.get("origin"), request.headers.get("host", "")
    if origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}"):
        remedy = "Use the server's own pages. Behind a proxy, pass the Host header on unchanged."
        raise Refusal(403, "foreign_origin", f"Pages from {origin!r} may not use this server.", remedy)
