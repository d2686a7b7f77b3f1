"""A worker started by `prunery serve`. It stops when its standard input closes, which is when the server is gone."""

import os
import signal
import sys
import threading

from prunery.errors import PruneryError
from service.launch import work
from service.settings import Settings


def _stop_with_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_stop_with_server, daemon=True).start()
    try:
        work(Settings.load(), *sys.argv[1:])
    except PruneryError as error:
        sys.exit(str(error))
