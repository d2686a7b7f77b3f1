"""A real PostgreSQL and a real S3 server (SeaweedFS), each in a temporary folder and on loopback only."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from service.state.tables import new_id
from tests.service.servers import Program, free_port

KEY, SECRET = "test-key", "test-secret"
LIMITED_KEY, LIMITED_PREFIX = "limited-key", "shared/team"


def postgres_programs() -> Path | None:
    on_path = [Path(found).resolve()] if (found := shutil.which("initdb")) else []
    return next((path.parent for path in [*on_path, *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]), None)


def pgbouncer_program() -> str | None:
    return shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")


def missing_programs() -> list[str]:
    found = {"PostgreSQL's initdb": postgres_programs(), "SeaweedFS's weed": shutil.which("weed")}
    return [name for name, path in found.items() if path is None]


class Postgres(Program):
    # The immediate shutdown: it writes no checkpoint, so the next start recovers as from a crash.
    stop_signal = signal.SIGQUIT

    def __init__(self, folder: Path) -> None:
        programs, data = postgres_programs(), str(folder / "data")
        # PostgreSQL refuses to run as root.
        options = {"cwd": folder} | ({"user": "nobody"} if os.getuid() == 0 else {})
        if "user" in options:
            shutil.chown(folder, "nobody")
        initdb = [programs / "initdb", "--no-sync", "--auth=trust", "--username=prunery", "--encoding=UTF8", data]
        subprocess.run(initdb, check=True, capture_output=True, **options)
        self.port = port = free_port()
        self.address = f"postgresql://prunery@127.0.0.1:{port}"
        command = [str(programs / "postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", "", "-N", "300"]
        super().__init__(command, folder / "log", **options)

    def is_ready(self) -> bool:
        import psycopg

        with suppress(psycopg.OperationalError):
            psycopg.connect(f"{self.address}/postgres").close()
            return True
        return False

    def new_database(self) -> dict[str, Any]:
        import psycopg

        name = f"test_{new_id()}"
        with psycopg.connect(f"{self.address}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {"database_url": f"{self.address}/{name}"}


class PgBouncer(Program):
    """With its default settings but for the pool's mode."""

    def __init__(self, postgres: Postgres, mode: str, folder: Path) -> None:
        self.port = free_port()
        (folder / "users").write_text('"prunery" ""\n')
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {folder / 'users'}\npool_mode = {mode}\n"
        )
        folder.chmod(0o755)
        options = {"user": "nobody"} if os.getuid() == 0 else {}
        super().__init__([pgbouncer_program(), str(folder / "pgbouncer.ini")], folder / "log", **options)

    def is_ready(self) -> bool:
        return "process up" in self.log.read_text()


class ObjectStore(Program):
    def __init__(self, folder: Path) -> None:
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        limited = {
            "name": "limited",
            "credentials": [{"accessKey": LIMITED_KEY, "secretKey": SECRET}],
            "actions": [f"{action}:{LIMITED_PREFIX}/*" for action in ("Read", "Write")],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity, limited]}))
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports: set[int] = set()
        while len(ports) < len(names):
            ports.add(free_port())
        flags: dict[str, Any] = dict(zip(names, ports, strict=True))
        # It also listens on a socket file for each gRPC port, at a path that no flag moves.
        self.sockets = [Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock") for name, port in flags.items()]
        self.options = {"endpoint_url": f"http://127.0.0.1:{flags['s3.port']}", "key": KEY, "secret": SECRET}
        flags |= {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "filer.localSocket": folder / "filer.sock",
            "master.peers": "none",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "volume.preStopSeconds": 0,
        }
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        super().__init__(command, folder / "log", cwd=folder)

    def file_system(self) -> Any:
        import s3fs

        return s3fs.S3FileSystem(**self.options, use_listings_cache=False, skip_instance_cache=True)

    def is_ready(self) -> bool:
        import httpx

        with suppress(httpx.TransportError):
            return httpx.get(f"{self.options['endpoint_url']}/healthz", verify=False, trust_env=False).is_success
        return False

    def new_store(self) -> dict[str, Any]:
        return {"storage_url": f"s3://prunery/{new_id()}", "storage_options": self.options}


@contextmanager
def postgres_and_s3() -> Iterator[tuple[Postgres, ObjectStore]]:
    with tempfile.TemporaryDirectory() as tables, tempfile.TemporaryDirectory() as objects:
        store = ObjectStore(Path(objects)).start(wait=False)
        try:
            with Postgres(Path(tables)) as postgres:
                store.await_ready()
                yield postgres, store
        finally:
            store.kill()
            for path in store.sockets:
                path.unlink(missing_ok=True)
