"""Names, against a small hub on this machine that speaks the real one's protocol to the real client."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch

from prunery.errors import InputError
from prunery.libraries.folders import names_in
from pruning.libraries import fetch
from pruning.libraries.login import use_service_login
from tests.pruning.libraries import tiny

constants = pytest.importorskip("huggingface_hub.constants")
TOKEN = "hf_test"


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The private repository a/b has a folder for each branch. Yields that root, and the models that were fetched."""
    root, fetched = tmp_path / "branches", []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            *_, action, revision = (path := urlsplit(self.path).path).split("/")[: 7 if "/api/" in path else 5]
            found = [each for each in root.iterdir() if unquote(revision) in (each.name, digest(each.name.encode()))]
            if self.headers["Authorization"] != f"Bearer {TOKEN}" or not found:
                return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound" if not found else "RepoNotFound"})
            commit, files = (
                digest(found[0].name.encode()),
                {name: (found[0] / name).read_bytes() for name in names_in(found[0])},
            )
            tree = [{"type": "file", "path": name, "size": len(b), "oid": digest(b)} for name, b in files.items()]
            replies = {"revision": {"id": "a/b", "sha": commit, "siblings": [{"rfilename": n} for n in files]}}
            body = files.get(path.split("/", 5)[-1]) or json.dumps(replies.get(action, tree)).encode()
            self.answer(200, body, {"X-Repo-Commit": commit, "ETag": f'"{digest(body)}"'})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("pruning.libraries.hub.export_loaded", lambda loaded, _: fetched.append(loaded))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield root, fetched
        server.shutdown()


def test_a_private_repository_is_fetched_at_its_revision_with_the_users_token(hub, tmp_path, monkeypatch):
    (root, fetched), models = hub, {"main": tiny.bert(), "v2": tiny.bert()}
    for branch, model in models.items():
        (tiny.saved(root / branch, model) / "modelling.py").write_text("pass")
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    with pytest.raises(InputError, match="hf auth login"):
        fetch("hf:a/b", tmp_path / "model.pt2")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for name, branch in (("hf:a/b@v2", "v2"), ("hf:a/b", "main")):
        fetch(name, tmp_path / "model.pt2")
        torch.testing.assert_close(fetched.pop().model.state_dict(), models[branch].state_dict())
    assert not list((tmp_path / "cache").rglob("*.py"))
    with pytest.raises(InputError, match="Check the name and the revision"):
        fetch("hf:a/b@v3", tmp_path / "model.pt2")


def test_a_repository_without_weights_says_so_and_an_older_one_has_them_in_torchs_format(hub, tmp_path):
    (root, fetched), model = hub, tiny.bert()
    for branch in ("main", "old"):
        (tiny.saved(root / branch, model) / "model.safetensors").rename(root / branch / "model.onnx")
    torch.save(model.state_dict(), root / "old" / "pytorch_model.bin")
    with pytest.raises(InputError, match="no PyTorch weights"):
        fetch("hf:a/b", tmp_path / "model.pt2")
    fetch("hf:a/b@old", tmp_path / "model.pt2")
    torch.testing.assert_close(fetched.pop().model.state_dict(), model.state_dict())


def test_timm_loads_from_any_repository(hub, tmp_path):
    (root, fetched), timm = hub, pytest.importorskip("timm")
    timm.models.save_for_hf(model := timm.create_model("test_resnet"), root / "main", safe_serialization=True)
    fetch("timm:hf-hub:a/b", tmp_path / "model.pt2")
    torch.testing.assert_close(fetched.pop().model.state_dict(), model.state_dict())


def test_every_chat_template_is_fetched_and_the_default_is_used(hub, tmp_path):
    (root, fetched), tokenizer = hub, tiny.tokenizer()
    tokenizer.chat_template = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    tiny.saved(root / "main", tiny.bert(), tokenizer)
    fetch("hf:a/b", tmp_path / "model.pt2")
    assert fetched[0].origin.files["additional_chat_templates/tools.jinja"] == "{{ tools }}"
    assert fetched[0].preprocessing.chat_template == "{{ messages }}"


@pytest.mark.parametrize("login", ["variable", "file"])
def test_a_service_reads_neither_its_operators_login_nor_what_that_has_cached(hub, tmp_path, monkeypatch, login):
    (hub[0] / "main").mkdir(parents=True)
    (hub[0] / "main" / "config.json").write_text("{}")
    variables = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path / "operator"), "NO_PROXY": "127.0.0.1"}
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | variables)
    if login == "file":
        (tmp_path / "operator").mkdir()
        (tmp_path / "operator" / "token").write_text(TOKEN)
    else:
        os.environ["HF_TOKEN"] = TOKEN

    def downloads():
        program = [sys.executable, "-c", "import huggingface_hub as hub; hub.snapshot_download('a/b')"]
        ran = subprocess.run(program, env=os.environ, capture_output=True, text=True)
        assert not ran.returncode or "RepositoryNotFoundError" in ran.stderr, ran.stderr
        return not ran.returncode

    assert downloads()
    for token in (None,) if login == "file" else (None, TOKEN, None):
        use_service_login(token, tmp_path / "service")
        assert downloads() == bool(token)
