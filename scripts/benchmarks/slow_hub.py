"""Serves one folder as the Hub does, with a delay for each request and a limit on each connection's rate."""

import hashlib
import json
import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

DELAY = 0.05  # seconds
RATE = 50_000_000  # bytes a second
COMMIT = "1" * 40
_STEP = 256 << 10


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def do_HEAD(self) -> None:
        self.do_GET()

    def do_GET(self) -> None:
        time.sleep(DELAY)
        path = urlsplit(self.path).path
        if "/resolve/" in path:
            self._send_file(FILES[path.rpartition("/")[2]])
            return
        entries = [
            {
                "type": "file",
                "path": name,
                "rfilename": name,
                "size": file.stat().st_size,
                "oid": _tag(file),
                "blobId": _tag(file),
            }
            for name, file in FILES.items()
        ]
        body = json.dumps(
            entries if "/tree/" in path else {"id": "owner/name", "sha": COMMIT, "siblings": entries}
        ).encode()
        self._send_head(200, {"Content-Length": len(body)})
        self.wfile.write(body)

    def _send_head(self, status: int, headers: dict) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send_file(self, path: Path) -> None:
        size, asked = path.stat().st_size, re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        first, end = (int(asked[1]), int(asked[2] or size - 1) + 1) if asked else (0, size)
        headers = {"Content-Length": end - first, "ETag": f'"{_tag(path)}"', "X-Repo-Commit": COMMIT}
        self._send_head(
            206 if asked else 200,
            headers | ({"Content-Range": f"bytes {first}-{end - 1}/{size}"} if asked else {}),
        )
        started = time.monotonic()
        with path.open("rb") as file:
            for offset in range(first, end, _STEP) if self.command == "GET" else ():
                count = min(_STEP, end - offset)
                time.sleep(max(0, started + (offset + count - first) / RATE - time.monotonic()))
                self.connection.sendfile(file, offset, count)


def _tag(path: Path) -> str:
    return hashlib.sha1(path.name.encode()).hexdigest()


if __name__ == "__main__":
    FILES = {path.name: path for path in Path(sys.argv[1]).iterdir()}
    ThreadingHTTPServer.request_queue_size = 64
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
