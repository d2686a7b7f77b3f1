"""The REST API. Nothing here imports torch or opens an upload."""
