"""A folder of temporary files that does not outlive its process for long, even after SIGKILL."""

import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

from service.state.privacy import private_folder


@contextmanager
def scratch_folder(home: Path) -> Iterator[Path]:
    """The folder stays locked while in use, so one that can be locked was left by a dead process.

    On NFS a lock on a folder is seen by one host only. So a folder is named after its host, and others leave it alone.
    """
    root, ours = home / "scratch", f"{quote(socket.gethostname(), safe='')}@"
    private_folder(root)
    with ExitStack() as stack:
        with _locked(root, fcntl.LOCK_EX):
            for other in root.iterdir():
                # Version 0.1.0 named no host.
                if other.name.startswith(ours) or "@" not in other.name:
                    with suppress(OSError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        shutil.rmtree(other)
            folder = Path(tempfile.mkdtemp(prefix=ours, dir=root))
            stack.enter_context(_locked(folder, fcntl.LOCK_EX))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
