"""The error family. Every error names its cause and the way out."""


class PruneryError(Exception):
    """A failure with a stable `code`, a `detail` that names the cause and a `remedy`."""

    def __init__(self, code: str, detail: str, remedy: str) -> None:
        super().__init__(code, detail, remedy)
        self.code = code
        self.detail = detail
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.detail}\n{self.remedy}"


class InputError(PruneryError):
    """The model, data or request cannot be used as given. Trying again unchanged will not help."""


class ServerError(PruneryError):
    """The server could not be reached, or a job failed for a reason other than its input."""
