"""A hub on loopback: enough of its API for `huggingface_hub` and `datasets` to list and fetch files."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY, COMMIT = "owner/name", "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.silent:
            self.server.closing.wait()
            return
        status, body, error = self._answer(unquote(urlsplit(self.path).path), self.server.files)
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        etag = hashlib.sha1(body).hexdigest()
        for name, value in {"Content-Length": len(body), "ETag": etag, "X-Repo-Commit": COMMIT, **error}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def _answer(self, path, files):
        _, known, rest = path.partition(f"/{REPOSITORY}")
        action, _, name = [*rest.strip("/").split("/", 2), "", ""][:3]
        if not known:
            return 404, {}, {"X-Error-Code": "RepoNotFound"}
        if action in ("", "revision"):
            return 200, {"id": REPOSITORY, "sha": COMMIT, "siblings": [{"rfilename": file} for file in files]}, {}
        if action in ("tree", "paths-info") and not name:
            return 200, [{"type": "file", "path": file, "size": len(files[file]), "oid": COMMIT} for file in files], {}
        if action == "resolve" and name in files:
            return 200, files[name], {}
        return 404, {}, {"X-Error-Code": "EntryNotFound"}

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(files):
    """While the server's `silent` is set, it takes connections and never answers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.silent, server.closing = files, False, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
