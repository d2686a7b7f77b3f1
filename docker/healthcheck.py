"""Exits with 0 if this container's worker has reached the database within a minute, or its API answers."""

import os
import socket
import time
from http.client import HTTPConnection
from pathlib import Path

heartbeats = Path(os.environ["PRUNERY_HOME"]).glob(f"scratch/{socket.gethostname()}@*/heartbeat")
if not any(time.time() - heartbeat.stat().st_mtime < 60 for heartbeat in heartbeats):
    connection = HTTPConnection("127.0.0.1", int(os.environ.get("PRUNERY_PORT", "8000")), timeout=10)
    connection.request("GET", "/healthz")
    raise SystemExit(connection.getresponse().status != 200)
