"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use here.

PyPI's gcp-storage-emulator lacks the preconditions that they send, and cannot refuse a caller.
"""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET = "models"
REASONS = {
    401: "Anonymous caller does not have storage.objects.list access to the Google Cloud Storage bucket.",
    403: "Access denied.",
    404: "No such object.",
    412: "At least one of the pre-conditions you specified did not hold.",
}


class Refused(Exception):
    pass


class Emulator(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), Handler)
        self.lock, self._generations, self.uploads = threading.RLock(), count(1), {}
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.objects, self.generations = {}, {}
        self.reads = []  # (name, bytes sent)
        self.refuse = lambda method, name: None  # may give a status; the name is empty for a listing

    def put(self, name, content):
        self.objects[name], self.generations[name] = content, next(self._generations)

    def put_folder(self, prefix, folder):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"gs://{BUCKET}/{prefix}"

    def describe(self, name):
        content, time = self.objects[name], "2026-01-01T00:00:00.000Z"
        facts = {"kind": "storage#object", "bucket": BUCKET, "name": name, "size": str(len(content))}
        facts |= {"generation": str(self.generations[name]), "metageneration": "1"}
        digest = base64.b64encode(hashlib.md5(content).digest()).decode()
        facts["crc32c"] = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        return facts | {"md5Hash": digest, "updated": time, "timeCreated": time}

    def handle_error(self, request, client_address):
        """Clients hang up on requests whose answer they no longer need."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def _answer(self):
        url = urlsplit(self.path)
        self.query, body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            with self.server.lock:
                status, content, headers = self._route(url.path, body)
        except Refused as refusal:
            (status,), headers = refusal.args, {}
            content = {"error": {"code": status, "message": REASONS[status]}} if status in REASONS else b""
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = _answer

    def _route(self, path, body):
        found = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?(.*)", path)
        if not found or found[1] != BUCKET:
            raise Refused(404)
        if not found[2]:
            raise Refused(403)  # the roles for objects do not reach the bucket's own record
        if self.command == "POST":
            return self._upload(body)
        self._admit(name := unquote(found[3]))
        if not name:
            return 200, self._list(), {}
        if name not in self.server.objects:
            raise Refused(404)
        if self.command == "DELETE":
            del self.server.objects[name], self.server.generations[name]
            return 204, b"", {}
        return self._download(name) if self.query.get("alt") == "media" else (200, self.server.describe(name), {})

    def _admit(self, name):
        if status := self.server.refuse(self.command, name):
            raise Refused(status)
        generation = str(self.server.generations.get(name, 0))
        if self.query.get("generation", generation) != generation:
            raise Refused(404)
        if self.query.get("ifGenerationMatch", generation) != generation:
            raise Refused(412)
        if self.query.get("ifGenerationNotMatch") == generation != "0":
            raise Refused(304)

    def _list(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(name for name in self.server.objects if name.startswith(prefix)):
            first, slash, _ = name.removeprefix(prefix).partition("/")
            if slash and self.query.get("delimiter"):
                folders.add(prefix + first + slash)
            else:
                items.append(self.server.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _download(self, name):
        content, status = self.server.objects[name], 200
        headers = {"x-goog-generation": self.server.generations[name], "x-goog-metageneration": 1}
        if span := self.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            size = len(content)
            start, end = (int(first), min(int(last or size) + 1, size)) if first else (max(size - int(last), 0), size)
            if start >= size:
                raise Refused(416)
            content, status, headers["Content-Range"] = content[start:end], 206, f"bytes {start}-{end - 1}/{size}"
        self.server.reads.append((name, len(content)))
        return status, content, headers

    def _upload(self, body):
        name, kind = self.query.get("name"), self.query.get("uploadType")
        if kind == "multipart":
            boundary = b"\n--" + re.search(r'boundary="(.*)"', self.headers["Content-Type"])[1].encode()
            facts, body = (part.split(b"\n\n", 1)[1] for part in body.split(boundary)[:2])
            name = json.loads(facts)["name"]
        self._admit(name)
        if kind == "resumable" and "upload_id" not in self.query:
            self.server.uploads[name] = b""
            return 200, b"", {"Location": f"http://{self.headers['Host']}{self.path}&upload_id=1"}
        if kind == "resumable":
            body = self.server.uploads[name] = self.server.uploads[name] + body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(body) - 1}"}
        self.server.put(name, body)
        return 200, self.server.describe(name), {}
