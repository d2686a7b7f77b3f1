"""Names, against a small hub on this machine that speaks the real one's protocol to the real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import torch

from prunery.errors import InputError
from pruning.libraries import fetch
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
            commit, files = digest(found[0].name.encode()), {p.name: p.read_bytes() for p in found[0].iterdir()}
            tree = [{"type": "file", "path": name, "size": len(b), "oid": digest(b)} for name, b in files.items()]
            replies = {"revision": {"id": "a/b", "sha": commit, "siblings": [{"rfilename": n} for n in files]}}
            body = files.get(path.split("/")[-1]) or json.dumps(replies.get(action, tree)).encode()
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
        monkeypatch.setattr("pruning.libraries.hub.export_loaded", lambda loaded, _: fetched.append(loaded.model))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield root, fetched
        server.shutdown()


def test_a_private_repository_is_fetched_at_its_revision_with_the_workers_token(hub, tmp_path, monkeypatch):
    (root, fetched), models = hub, {"main": tiny.bert(), "v2": tiny.bert()}
    for branch, model in models.items():
        (tiny.saved(root / branch, model) / "modelling.py").write_text("pass")
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    with pytest.raises(InputError, match="set HF_TOKEN where the worker runs"):
        fetch("hf:a/b", tmp_path / "model.pt2")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    for name, branch in (("hf:a/b@v2", "v2"), ("hf:a/b", "main")):
        fetch(name, tmp_path / "model.pt2")
        torch.testing.assert_close(fetched.pop().state_dict(), models[branch].state_dict())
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
    torch.testing.assert_close(fetched.pop().state_dict(), model.state_dict())


def test_timm_loads_from_any_repository(hub, tmp_path):
    (root, fetched), timm = hub, pytest.importorskip("timm")
    timm.models.save_for_hf(model := timm.create_model("test_resnet"), root / "main", safe_serialization=True)
    fetch("timm:hf-hub:a/b", tmp_path / "model.pt2")
    torch.testing.assert_close(fetched.pop().state_dict(), model.state_dict())
