"""Prunery's Python API."""

from prunery.errors import InputError, PruneryError, ServerError

__all__ = ["InputError", "PruneryError", "ServerError"]
