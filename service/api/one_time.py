"""The secrets of a private server. They are only ever in memory, so they end with it."""

import hmac
import secrets
from dataclasses import dataclass, field


def _new_secret() -> str:
    return secrets.token_urlsafe(32)


@dataclass(repr=False)
class OneTimeSecrets:
    token: str = field(default_factory=_new_secret)
    """For the client that started the server."""
    link_key: str = field(default_factory=_new_secret)
    """Logs one browser in, once, since a link stays behind in a terminal and in a browser's history."""
    login: str = field(default_factory=_new_secret)
    """That browser's cookie."""

    def admit(self, token: str, login: str | None) -> bool:
        return _equal(token, self.token) if login is None else _equal(login, self.login)

    def use_link(self, key: str) -> bool:
        if is_right := _equal(key, self.link_key):
            self.link_key = _new_secret()
        return is_right

    def end_login(self, login: str) -> None:
        if _equal(login, self.login):
            self.login = _new_secret()


def _equal(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())
