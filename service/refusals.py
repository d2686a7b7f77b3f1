"""Errors that carry an HTTP status."""

from prunery.errors import InputError


class Refusal(InputError):
    """A request that cannot be served as it stands."""

    def __init__(self, status: int, code: str, detail: str, remedy: str, field: str | None = None) -> None:
        super().__init__(code, detail, remedy)
        self.status = status
        self.field = field


def not_found(kind: str, name: object) -> Refusal:
    return Refusal(404, "not_found", f"There is no {kind} {name!r}.", f"List the {kind}s to see which there are.")
