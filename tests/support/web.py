"""A web server on loopback with one file, whose downloads can be made to fail."""

import re
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SIGNATURE = "signature=0123456789abcdef"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, content = self.server, self.server.content
        etag = f'"{zlib.crc32(content)}"'
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        partial = asked and server.ranges and self.headers.get("If-Range", etag) == etag
        start, end = (int(asked[1]), int(asked[2] or len(content) - 1)) if partial else (0, None)
        body = content[start : None if end is None else end + 1]
        server.starts.append(start)
        fault = server.faults.pop(0) if server.faults else None
        if not self.path.endswith(f"?{SIGNATURE}") or isinstance(fault, int):
            self.send_error(fault or 403)
            return
        self.send_response(206 if partial else 200)
        if partial:
            self.send_header("Content-Range", f"bytes {start}-{end}/{server.size or len(content)}")
        self.send_header("Content-Length", len(body))
        self.send_header("Content-Type", server.kind)
        self.send_header("ETag", etag)
        self.end_headers()
        if fault == "cut and change":
            server.content = server.next_content
        self.wfile.write(body[: len(body) // 2] if fault else body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(content, name="data.zip"):
    """Yields the server, whose `url` is signed. Each request takes the next of its `faults`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.content, server.kind, server.size = content, "application/octet-stream", None
        server.ranges, server.faults, server.starts = True, [], []
        server.public_url = f"http://127.0.0.1:{server.server_port}/{name}"
        server.url = f"{server.public_url}?{SIGNATURE}"
        (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
