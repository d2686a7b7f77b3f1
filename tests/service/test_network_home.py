"""SQLite is refused on a network file system. The mount tables here are made up."""

from types import SimpleNamespace

import pytest

from prunery.errors import InputError
from service.settings import Settings
from service.state.backend import open_backend, open_database
from service.state.mounts import network_file_system


@pytest.fixture
def mount(monkeypatch):
    table = [SimpleNamespace(device="/dev/sda1", mountpoint="/", fstype="ext4")]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: table)
    return lambda source, folder, kind: table.append(
        SimpleNamespace(device=source, mountpoint=str(folder.resolve()), fstype=kind)
    )


@pytest.mark.parametrize(
    ("source", "kind", "is_remote"),
    [
        ("filer:/export/home", "nfs4", True),
        ("//filer/homes", "cifs", True),
        ("me@laptop:", "fuse.sshfs", True),
        ("scratch", "gpfs", True),
        ("10.0.0.1@o2ib:/fs", "a-type-that-nobody-listed", True),
        ("fuse-overlayfs", "fuse.fuse-overlayfs", False),
        ("C:/", "9p", False),
        ("/dev/disk/by-path/pci-0000:00:1f.2", "xfs", False),
    ],
)
def test_a_network_file_system_is_known_by_its_type_or_its_source(mount, tmp_path, source, kind, is_remote):
    mount("systemd-1", tmp_path, "autofs")
    mount(source, tmp_path, kind)
    assert network_file_system(tmp_path / "home") == (kind if is_remote else None)


def test_the_mount_that_holds_the_folder_decides(mount, tmp_path):
    mount("filer:/home", tmp_path / "net", "nfs")
    mount("/dev/sdb1", tmp_path / "net/local", "ext4")
    (tmp_path / "link").symlink_to(tmp_path / "net")
    found = [network_file_system(tmp_path / name) for name in ("link/a", "net/local/a", "network")]
    assert found == ["nfs", None, None]


def test_sqlite_on_nfs_is_refused_before_it_is_opened_and_the_rest_of_a_home_may_be_there(mount, tmp_path):
    mount("filer:/home", tmp_path / "home", "nfs4")
    with pytest.raises(InputError, match=r"(?s)nfs4.*--home"), open_database(Settings(home=tmp_path / "home")):
        pass
    assert not list((tmp_path / "home").iterdir())
    with open_backend(Settings(home=tmp_path / "home", database_url=f"sqlite:///{tmp_path}/local.db")):
        assert (tmp_path / "home/store").is_dir()
