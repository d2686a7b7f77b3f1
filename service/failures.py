"""Failures as they are stored with a job, a task or an upload."""

import errno

from prunery.errors import InputError, PruneryError


def failure(code: str, detail: str, remedy: str, kind: str = "server") -> dict[str, str]:
    # A detail may quote an upload, at any length and in any broken encoding.
    detail, remedy = (text[:4000].encode(errors="replace").decode() for text in (detail, remedy))
    return {"code": code, "detail": detail, "remedy": remedy, "kind": kind}


def failure_of(error: Exception) -> dict[str, str]:
    if isinstance(error, PruneryError):
        return failure(error.code, error.detail, error.remedy, "input" if isinstance(error, InputError) else "server")
    if is_disk_full(error):
        remedy = "Free some space, for example by deleting old jobs, and try again."
        return failure("storage_full", "A file could not be written for lack of space.", remedy)
    remedy = "This is a fault in Prunery. Please report it, with the traceback from the worker's log."
    return failure("internal_error", f"{type(error).__name__}: {error}", remedy)


def is_disk_full(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
