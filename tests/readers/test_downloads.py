"""A download is named, with its size, before it starts. The hub here is a local stand-in."""

import hashlib
import http.server
import io
import json
import sys
import threading
from pathlib import Path

import pytest
import torch

import conceptlens as cl
from conceptlens.readers.downloads import announce_hub_download, announce_torch_download

constants = pytest.importorskip("huggingface_hub.constants")


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves ``server.files`` from any repository, and records what had been said by then."""

    def do_HEAD(self):
        name = self.path.partition("?")[0].rpartition("/")[2]
        self.server.requests.append((self.command, name, sys.stderr.getvalue()))
        content = self.server.files.get(name)
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", self.server.commit)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.requests, server.commit = {}, [], "a" * 40
        server.address = f"http://127.0.0.1:{server.server_port}"
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def said_by(call, *arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "stderr", io.StringIO())
        call(*arguments, **options)
        return sys.stderr.getvalue()


def test_a_model_is_announced_once_and_again_when_it_is_replaced(server):
    timm = pytest.importorskip("timm")
    from safetensors.torch import save

    def publish():
        server.files["model.safetensors"] = save(timm.create_model("test_resnet").state_dict())
        return f"({len(server.files['model.safetensors']) / 1e6:.1f} MB)"

    size = publish()
    said_by(cl.load_model, "timm:test_resnet")
    assert "timm/test_resnet.r160_in1k, to download it" in server.requests[0][2]
    said_before = {(method, file): said for method, file, said in server.requests}
    assert size in said_before["GET", "model.safetensors"]
    server.commit = "b" * 40
    assert "Downloading" not in said_by(cl.load_model, "timm:test_resnet")
    size, server.commit = publish(), "c" * 40
    assert size in said_by(cl.load_model, "timm:test_resnet")


def test_the_first_request_for_a_missing_model_follows_a_line(server):
    pytest.importorskip("transformers")
    with pytest.raises(cl.ConceptLensError, match="Cannot load some/model"):
        said_by(cl.load_model, "hf:some/model")
    assert "some/model, to download it" in server.requests[0][2]


def test_shards_are_added_up_and_settings_are_counted_alone(server):
    index = json.dumps({"weight_map": {"a": "1.bin", "b": "2.bin", "c": "2.bin"}}).encode()
    server.files = {"model.safetensors.index.json": index, "config.json": b" " * 700}
    server.files |= {"1.bin": b"1" * 1000, "2.bin": b"2" * 2000}
    assert "Downloading a/b (3.0 kB)" in said_by(announce_hub_download, "a/b", None)
    assert "of a/b (700 bytes)" in said_by(announce_hub_download, "a/b", None, weights=False)


def test_a_file_of_torch_hub(server):
    server.files["w.pth"], url = bytes(5000), f"{server.address}/w.pth"
    assert "Downloading net (5.0 kB)" in said_by(announce_torch_download, "net", url)
    folder = Path(torch.hub.get_dir(), "checkpoints")
    folder.mkdir(parents=True)
    (folder / "w.pth").touch()
    assert not said_by(announce_torch_download, "net", url)


def test_torchvision_knows_its_sizes(server, monkeypatch, capsys):
    pytest.importorskip("torchvision")

    def refuse(*arguments, **options):
        raise OSError("no network")

    monkeypatch.setattr(torch.hub, "download_url_to_file", refuse)
    with pytest.raises(cl.ConceptLensError, match="no network"):
        cl.load_model("torchvision:squeezenet1_1")
    assert "Downloading squeezenet1_1 (5.0 MB)" in capsys.readouterr().err
