"""How a hub model reaches a worker. The hub is a small server on loopback that wants a token."""

import hashlib
import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from sweeper.runtime.cluster import weights
from sweeper.store.folder import RunFolder
from trainables.errors import InputError
from trainables.models.source import Source

COMMIT, TOKEN = "c" * 40, "hf_s3cret"
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}
SOURCE = Source("gated/model", COMMIT)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if "/tree/" in self.path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": name} for name, data in FILES.items()
            ]
        else:
            listing = {"id": SOURCE.name, "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        body = FILES.get(self.path.rpartition("/")[2]) or json.dumps(listing).encode()
        self.send_response(200 if allowed else 401)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def become_node(tmp_path, monkeypatch):
    """Gives this process the hub cache of the named node, and no token."""
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        yield lambda name: monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / name))
        server.shutdown()


def content(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_worker_without_shared_storage_downloads_with_the_drivers_token(become_node, tmp_path):
    become_node("worker")
    with pytest.raises(InputError, match="log in if the model is gated"):
        SOURCE.folder()
    given = replace(SOURCE, shared_copy=tmp_path / "on the driver", token=lambda: TOKEN)
    assert content(given.folder()) == FILES
    assert given.key == SOURCE.key


def test_workers_that_cannot_see_the_drivers_cache_read_a_copy_in_the_run_folder(
    become_node, tmp_path, monkeypatch
):
    become_node("driver")
    replace(SOURCE, token=lambda: TOKEN).folder()
    monkeypatch.setattr(weights.nodes, "all_see", lambda path: False)
    given = weights.SharedWeights(RunFolder(tmp_path / "run"))(SOURCE)
    become_node("worker")
    assert given.folder().is_relative_to(tmp_path / "run")
    assert content(given.folder()) == FILES
    assert not any(file.is_symlink() for file in given.folder().iterdir())
    assert not (tmp_path / "worker").exists()
