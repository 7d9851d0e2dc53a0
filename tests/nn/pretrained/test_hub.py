"""Loading by name, from a stand-in for the Hub on this machine."""

import functools
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest

import exprc
from exprc import nn
from tests.nn.pretrained.checkpoints import Checkpoint


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.checkpoint.folder / self.path.rpartition("/")[2]
        found = self.path.startswith("/owner/tiny/resolve/") and path.is_file()
        body = path.read_bytes() if found else b""
        self.send_response(200 if found else 404)
        if not found:
            self.send_header("X-Error-Code", "EntryNotFound" if "/owner/tiny/" in self.path else "RepoNotFound")
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.server.downloads.append(path.name)
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.checkpoint, server.downloads = Checkpoint(tmp_path), []
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache"}
        download = functools.partial(huggingface_hub.hf_hub_download, token=False, **options)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_fetched(hub):
    (hub.checkpoint.folder / "pytorch_model.bin").touch()
    nn.load_pretrained("owner/tiny")
    assert hub.downloads == ["config.json", "model.safetensors"]


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    hub.checkpoint.write_config(model_type="t5")
    with pytest.raises(exprc.ExprcError, match="unsupported-model"):
        nn.load_pretrained("owner/tiny")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize("name", ["owner/absent", "not a name", ""])
def test_an_unknown_name_is_reported(hub, name):
    with pytest.raises(exprc.ExprcError, match="model-not-found"):
        nn.load_pretrained(name)


def test_offline_only_what_was_downloaded_loads(hub, monkeypatch):
    hub.checkpoint.shard()
    nn.load_pretrained("owner/tiny")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    nn.load_pretrained("owner/tiny")
    with pytest.raises(exprc.ExprcError, match=r"\[offline\].*owner/other"):
        nn.load_pretrained("owner/other")
