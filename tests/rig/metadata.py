"""EC2's metadata service on loopback, as far as a role's credentials go. It requires IMDSv2."""

import json
import threading
from contextlib import contextmanager

from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

ROLES = "/latest/meta-data/iam/security-credentials/"


class Metadata:
    def __init__(self, access_key):
        self.access_key = access_key
        self.tokens_asked = 0
        self.tokens_to_miss = 0  # requests for a token that get no reply
        self.has_role = True
        self.closed = threading.Event()

    @Request.application
    def answer(self, request):
        if request.method == "PUT":
            self.tokens_asked += 1
            if self.tokens_asked <= self.tokens_to_miss:
                self.closed.wait()
            return Response("a-token")
        if request.headers.get("X-aws-ec2-metadata-token") != "a-token":
            return Response(status=401)
        if not self.has_role:
            return Response(status=404)
        if request.path == ROLES:
            return Response("a-role")
        keys = {"AccessKeyId": self.access_key, "SecretAccessKey": "secret", "Token": "token"}
        return Response(json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}))


@contextmanager
def serve(access_key):
    metadata = Metadata(access_key)
    server = make_server("127.0.0.1", 0, metadata.answer, threaded=True)
    metadata.url = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield metadata
    finally:
        metadata.closed.set()
        server.shutdown()
