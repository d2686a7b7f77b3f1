"""Failures as they are stored with a job, a task or an upload."""

from prunery.errors import InputError, PruneryError
from service.disk_space import disk_full, is_disk_full


def failure(code: str, detail: str, remedy: str, kind: str = "server") -> dict[str, str]:
    # A detail may quote an upload, at any length and in any broken encoding.
    detail, remedy = (text[:4000].encode(errors="replace").decode() for text in (detail, remedy))
    return {"code": code, "detail": detail, "remedy": remedy, "kind": kind}


def failure_of(error: Exception) -> dict[str, str]:
    # A reader may have blamed its input for what the disk did.
    if is_disk_full(error) and getattr(error, "code", None) != "storage_full":
        error = disk_full()
    if isinstance(error, PruneryError):
        return failure(error.code, error.detail, error.remedy, "input" if isinstance(error, InputError) else "server")
    remedy = "This is a fault in Prunery. Please report it, with the traceback from the worker's log."
    return failure("internal_error", f"{type(error).__name__}: {error}", remedy)
