"""Coming back, after logging in, to the page that was asked for."""

import re
from urllib.parse import quote, urlencode

from fastapi import Request


def login_url(wanted: str, *, failed: bool = False) -> str:
    query = ({"failed": "1"} if failed else {}) | ({"next": wanted} if wanted != "/" else {})
    return f"/login?{urlencode(query)}" if query else "/login"


def address_of(request: Request) -> str:
    query = request.scope["query_string"].decode("latin-1")
    return local_address(quote(request.scope["path"]) + (f"?{query}" if query else ""))


def local_address(wanted: str) -> str:
    """The list of jobs, unless `wanted` is on this server. Browsers take `//host` and `/\\\\host` for another one."""
    return wanted if re.fullmatch(r"/(?![/\\])[!-~]{0,2000}", wanted) else "/"
