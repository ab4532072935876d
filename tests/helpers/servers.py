"""A web server on loopback that serves a folder, also as the Hub does, and fails when it is told to."""

import hashlib
import json
import re
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    time: float


class Server(ThreadingHTTPServer):
    """As the Hub, it has one repository, whose commits are the folders in `root`. The last is main."""

    request_queue_size = 64

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url = Path(root), f"http://127.0.0.1:{self.server_port}"
        self.requests, self.sent = [], []
        # It is given each handler, and returns true if it has answered.
        self.intercept = lambda handler: False
        self.tags = "strong"  # or "weak", "head only" or "none"
        self.has_ranges = self.lists_sizes = True
        self.store = None  # another server, to which the Hub redirects

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)

    def fetched(self, ending=""):
        """How many bytes it has sent of such files since the last call."""
        sent, self.sent = self.sent, []
        return sum(count for path, count in sent if path.endswith(ending))


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # It breaks the connection after this many bytes of a file.
    cut_after = None

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.cut_after])
            self.close_connection = self.cut_after is not None
        return True

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append(Request(self.command, self.path, dict(self.headers), time.monotonic()))
        if server.intercept(self):
            return
        if match := re.fullmatch(r"/api/models/owner/name/revision/(.+)", path):
            self.revision(match[1])
        elif (match := re.fullmatch(r"/owner/name/resolve/(.+)", path)) and server.store:
            content = (server.root / match[1]).read_bytes()
            location = f"{server.store.url}/{match[1]}?signature=of-the-store"
            self.answer(
                302, Location=location, X_Linked_Size=len(content), X_Linked_ETag=f'"{digest(content)}"'
            )
        else:
            self.file(server.root / (match[1] if match else path[1:]))

    def revision(self, name):
        commits = sorted(path.name for path in self.server.root.iterdir())
        if (commit := {"main": commits[-1], "refs/pr/1": commits[0]}.get(name, name)) not in commits:
            return self.answer(404, X_Error_Code="RevisionNotFound")
        folder = self.server.root / commit
        files = [
            {"rfilename": str(path.relative_to(folder))}
            | (
                {"size": path.stat().st_size, "blobId": digest(path.read_bytes())}
                if self.server.lists_sizes
                else {}
            )
            for path in folder.rglob("*")
            if path.is_file()
        ]
        return self.answer(200, json.dumps({"sha": commit, "siblings": files}).encode())

    def file(self, path):
        if not path.is_file():
            return self.answer(404)
        server, status = self.server, path.stat()
        tag = f'"{digest(path.read_bytes()) if "resolve" in self.path else status.st_mtime_ns}"'
        is_tagged = server.tags != "none" and (server.tags != "head only" or self.command == "HEAD")
        headers = {"ETag": "W/" * (server.tags == "weak") + tag} if is_tagged else {}
        if self.command == "HEAD":
            return self.answer(200, Content_Length=status.st_size, **headers)
        if is_tagged and self.headers.get("If-Match", tag) != tag:
            return self.answer(412)
        asked = (
            re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if server.has_ranges else None
        )
        first, end = (int(asked[1]), min(int(asked[2]) + 1, status.st_size)) if asked else (0, status.st_size)
        if first >= status.st_size and asked:
            return self.answer(416)
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(end - first)
        server.sent.append((path.name, len(body[: self.cut_after])))
        if asked:
            headers["Content_Range"] = f"bytes {first}-{end - 1}/{status.st_size}"
        return self.answer(206 if asked else 200, body, **headers)


def digest(content):
    return hashlib.sha1(content).hexdigest()
