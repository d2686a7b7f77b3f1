"""Whether a folder is on another machine's disk."""

import re
from pathlib import Path

import psutil

# Those whose source does not show that they are remote.
_NETWORK_TYPES = frozenset(
    "afpfs afs beegfs ceph ceph-fuse cifs davfs gcsfuse glusterfs gpfs juicefs lustre mountpoint-s3 nfs nfs4 panfs "  # noqa: SIM905
    "rclone s3fs smb3 smbfs sshfs webdav wekafs".split()
)
_REMOTE_SOURCE = re.compile(r"//|[^/]{2,}:/")
"""//host/share, host:/path or a URL. One letter before the colon is a Windows drive."""


def network_file_system(folder: Path) -> str | None:
    """Its type, such as `nfs4`, or None for a local disk."""
    place = folder.resolve()
    above = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    # Of two mounts on one folder, as an automounter makes, the later hides the earlier.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    if mount and (mount.fstype.removeprefix("fuse.") in _NETWORK_TYPES or _REMOTE_SOURCE.match(mount.device)):
        return mount.fstype
    return None
