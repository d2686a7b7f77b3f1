"""Whose login a worker's compute process inherits. tests/pruning/libraries/test_hub.py shows what each may read."""

import os

import pytest

from service import launch
from service.settings import Settings


class Started(Exception):
    pass


@pytest.mark.parametrize(
    ("owner", "setting", "token"), [(None, None, ""), (None, "hf_service", "hf_service"), ("me", None, "hf_operator")]
)
def test_only_a_private_worker_keeps_its_users_login(tmp_path, monkeypatch, owner, setting, token):
    def start(*_):
        raise Started

    monkeypatch.setattr(os, "environ", {**os.environ, "HF_TOKEN": "hf_operator", "HF_HUB_CACHE": "operators"})
    monkeypatch.setattr(launch, "ComputeProcess", start)
    monkeypatch.setattr(launch, "configure_logs", lambda _: None)
    with pytest.raises(Started):
        launch.work(Settings(home=tmp_path, hub_token=setting), owner=owner)
    assert os.environ["HF_TOKEN"] == token
    assert (os.environ["HF_HUB_CACHE"] == "operators") == bool(owner)
