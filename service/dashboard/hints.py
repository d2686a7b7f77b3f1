"""The commands that pages suggest, completed so that they reach this server."""

import re
import shlex

from fastapi import Request

from service.reporting.spec_flags import SPEC_FIELDS
from service.settings import Settings, is_loopback

# The shell stops with these words if the variable is unset.
TOKEN_PREFIX = 'PRUNERY_TOKEN="${PRUNERY_TOKEN:?Set it to your token}"'
_WORKER = "`prunery worker"
_SHARED_SETTINGS = ("database_url", "storage_url", "storage_options")


def completed(message: str, request: Request) -> str:
    """With what a command in the message needs in order to reach this server."""
    message = message.replace("timer.py URL", f"timer.py {shlex.quote(str(request.base_url).rstrip('/'))}")
    return _with_home(message, request.app.state.backend.settings)


def fields_named_in(remedy: str) -> list[str]:
    """The dotted paths of the form's fields that an error's remedy speaks of, by their name or their flag."""
    words = set(re.findall(r"[a-z_]+", remedy.replace("--", "").replace("-", "_")))
    return [path for name, path in SPEC_FIELDS.items() if "." in path and {name, path.partition(".")[2]} & words]


def _with_home(message: str, settings: Settings) -> str:
    if _WORKER not in message:
        return message
    if not (settings.database_url and settings.storage_url):
        message = message.replace(_WORKER, f"{_WORKER} --home {shlex.quote(str(settings.home))}")
    # Only their names, since the values hold passwords.
    variables = [f"PRUNERY_{name.upper()}" for name in _SHARED_SETTINGS if getattr(settings, name)]
    return f"{message} Give it the server's {' and '.join(variables)}." if variables else message


def token_hint(request: Request, settings: Settings) -> str:
    """Anyone may open the login page, so only a visitor on the server's own machine is told where its home is."""
    start = "Whoever runs this server makes one with `prunery token create NAME"
    if settings.database_url:
        return f"{start}`, under the server's PRUNERY_DATABASE_URL."
    if request.client and is_loopback(request.client.host) and is_loopback(request.url.hostname or ""):
        return f"{start} --home {shlex.quote(str(settings.home))}`."
    return f"{start} --home HOME`, where HOME is the server's home folder."
