"""Taking `kill`, `timeout` and a closed terminal as Ctrl-C, so that a command tidies up however it is stopped."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stopping_as_on_ctrl_c() -> Iterator[None]:
    terminal = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]
    is_stopping = False

    def handle(number: int, _: object) -> None:
        nonlocal is_stopping
        if number == signal.SIGHUP:
            # Writing to a terminal that has closed fails.
            with open(os.devnull, "wb") as nowhere:
                for descriptor in terminal:
                    os.dup2(nowhere.fileno(), descriptor)
        # `timeout` and a closing shell each signal twice, and the second must not break off the tidying up.
        if not is_stopping:
            is_stopping = True
            raise KeyboardInterrupt

    # `nohup` asks for SIGHUP to be ignored.
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
