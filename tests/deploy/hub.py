"""A stand-in for Hugging Face, on loopback. Every model in it has the same files, but for some configs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from scripts.bench.configs import LLAMA_8B, LLAMA_70B

TOKEN = "hf_aSecretThatMustNotShow"
COMMIT = "c" * 40
PARAMETERS = {"acme/8b": 8e9, "acme/32b": 32e9, "acme/70b": 70e9}  # what these claim
CONFIGS = {"acme/8b": LLAMA_8B, "acme/32b": LLAMA_70B | {"num_hidden_layers": 35}, "acme/70b": LLAMA_70B}
CONFIGS["acme/mamba"] = {"model_type": "mamba"}
MODELS = "acme/open", "acme/gated", "acme/mamba", *PARAMETERS


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        api, model, verb, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)/?([^/]*)/?(.*)", path).groups()
        files = dict(self.server.files)
        if model in CONFIGS:
            files["config.json"] = json.dumps(CONFIGS[model]).encode()
        if model not in MODELS:
            return self._answer(404, b"", X_Error_Code="RepoNotFound")
        if api:
            return self._answer(200, json.dumps(_describe(model, files, verb)).encode())
        if model == "acme/gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._answer(403, b"", X_Error_Code="GatedRepo")
        name = rest.partition("/")[2]
        if name not in files:
            return self._answer(404, b"", X_Error_Code="EntryNotFound")
        if self.command == "GET":
            self.server.downloads.append(name)
        return self._answer(200, files[name], X_Repo_Commit=COMMIT, ETag=f'"{_id(files[name])}"')

    do_HEAD = do_GET

    def _answer(self, status, body, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def _id(content):
    return hashlib.sha1(content).hexdigest()


def _describe(model, files, verb):
    total = int(PARAMETERS.get(model, 0))
    if verb == "tree":
        sizes = {name: len(data) for name, data in files.items()} | ({"model.safetensors": 2 * total} if total else {})
        return [{"type": "file", "path": name, "size": sizes[name], "oid": _id(data)} for name, data in files.items()]
    siblings = [{"rfilename": name} for name in files]
    return {"id": model, "sha": COMMIT, "siblings": siblings, "safetensors": {"total": total, "parameters": {}}}


@contextmanager
def serve_hub(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.downloads = {path.name: path.read_bytes() for path in folder.iterdir()}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
