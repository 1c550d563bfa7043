"""A test may skip for a model that the hub withholds, and for no other failure to download it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from tests.unreliable_hub import download_or_skip

COMMIT = "c" * 40


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        lists = self.server.lists_files and self.path.startswith("/api/")
        files = [{"type": "file", "path": "model.safetensors", "size": 1, "oid": COMMIT}]
        model = {"id": "acme/model", "sha": COMMIT, "siblings": [{"rfilename": "model.safetensors"}]}
        self.send_response(200 if lists else self.server.status)
        self.end_headers()
        if lists:
            self.wfile.write(json.dumps(files if "/tree/" in self.path else model).encode())

    do_HEAD = do_GET


@pytest.fixture(params=[False, True], ids=["the_whole_model", "the_weights_alone"])
def hub(request, monkeypatch, tmp_path):
    """A hub on loopback that answers with its `status`, and an empty cache."""
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        server.lists_files = request.param
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [403, 404])
def test_a_withheld_model_skips_with_the_cause(hub, status):
    hub.status = status
    with pytest.raises(pytest.skip.Exception, match=f"the hub answers {status} for acme/model"):
        download_or_skip("acme/model")


@pytest.mark.parametrize("status", [400, 401])
def test_any_other_refusal_is_an_error(hub, status):
    hub.status = status
    with pytest.raises((OSError, pytest.skip.Exception)) as raised:
        download_or_skip("acme/model")
    assert isinstance(raised.value, OSError)
