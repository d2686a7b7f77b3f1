"""Every setting of a server or a worker. Each is also a `PRUNERY_*` variable."""

import json
import os
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from prunery.errors import InputError
from service.disk_space import disk_full, is_disk_full

GIB = 2**30


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="PRUNERY_", env_ignore_empty=True, use_attribute_docstrings=True)

    home: Path = Field(default=Path("~/.prunery"), validate_default=True)
    """Holds scratch files, and the database and the store unless they are set."""
    database_url: str | None = Field(default=None, repr=False)
    """`postgresql://user:password@host/name`."""
    storage_url: str | None = None
    """`s3://bucket/prefix`, or a folder."""
    storage_options: dict[str, Any] = Field(default={}, repr=False)
    """Passed to the store's fsspec file system: for S3, `endpoint_url`, `key` and `secret`."""

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    require_token: bool = False
    """Ask even the server's own user, on loopback, for a token. Everybody else always needs one."""
    hub_names: bool = True
    """Whether a request may name a `timm:`, `hf:` or `torchvision:` model for a worker to download."""
    hub_token: str | None = Field(default=None, repr=False)
    """The Hugging Face token for those. Everyone who may submit a job can prune what it reads."""

    max_upload_bytes: int = Field(default=64 * GIB, gt=0)
    max_queued_jobs: int = Field(default=1000, gt=0)
    max_compute_bytes: int | None = Field(default=None, gt=0)
    """The resident size at which a compute process is killed. The default is 90% of the machine's memory."""
    max_analysis_seconds: float = Field(default=1800, gt=0)
    """For reading one upload, or downloading one hub model."""
    max_step_seconds: float = Field(default=6 * 3600, gt=0)
    """For preparing, verifying or one trial, beyond the fine-tuning time that the search grants it."""

    compute_threads: int | None = Field(default=None, gt=0)
    """For a worker's fine-tuning. The default is torch's, shared out among the workers that `serve` starts."""
    heartbeat_seconds: float = Field(default=1, gt=0)
    lost_after_seconds: float = Field(default=30, gt=0)
    """How long a worker may be silent before the others take over its work."""

    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    engine: str = "search"
    """The package that holds `steps`, which a compute process runs. Tests and benchmarks swap in their own."""

    @field_validator("home")
    @classmethod
    def _make_absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @classmethod
    def load(cls, **given: Any) -> Self:
        """Read the environment, with the `given` values that are not None taking precedence."""
        remedy = "Correct the option, or the PRUNERY_* variable of that name."
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            detail = f"The setting {first['loc'][0]} is wrong: {first['msg']}."
            raise InputError("bad_setting", detail, remedy) from None
        except SettingsError as error:
            raise InputError("bad_setting", f"A setting is not valid JSON: {error}.", remedy) from None

    @property
    def needs_token(self) -> bool:
        return self.require_token or not is_loopback(self.host)

    def make_home(self) -> None:
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            if is_disk_full(error):
                raise disk_full(self.home) from error
            detail = f"The home folder {self.home} cannot be made: {error.strerror}."
            raise InputError("bad_setting", detail, "Give another with --home.") from error

    def environment(self) -> dict[str, str]:
        """The variables under which a child process has these settings."""
        inherited = {name: value for name, value in os.environ.items() if not _is_setting(name)}
        own = {
            f"PRUNERY_{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in self.model_dump(mode="json", exclude_none=True).items()
        }
        return inherited | own


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_setting(variable: str) -> bool:
    return variable.startswith("PRUNERY_") and variable.removeprefix("PRUNERY_").lower() in Settings.model_fields
