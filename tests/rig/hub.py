"""A Hugging Face Hub on loopback, which serves the files of a folder."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import torchvision
from safetensors.torch import save_file

from tests.support.datasets import SMALL_ARCH

MODEL, SMALL_MODEL = "lab/resnet.in1k", "lab/small.in1k"
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]


def publish(folder):
    """Writes a ResNet-18 and a smaller model, as timm publishes them."""
    for name, arch in ((MODEL, "resnet18"), (SMALL_MODEL, SMALL_ARCH)):
        (folder / name).mkdir(parents=True)
        torch.manual_seed(1)
        state = torchvision.models.get_model(arch).state_dict()
        save_file(state, folder / name / "model.safetensors")
        inputs = {"mean": MEAN, "std": STD, "input_size": [3, 32, 32], "tag": "in1k"}
        config = {"architecture": arch, "pretrained_cfg": inputs}
        (folder / name / "config.json").write_text(json.dumps(config))


def serve(folder):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, name = self.path.lstrip("/").partition("/resolve/main/")
            found = (folder / repository / name).is_file()
            content = (folder / repository / name).read_bytes() if found else b""
            self.send_response(200 if found else 404)
            lacking = "EntryNotFound" if (folder / repository).exists() else "RepoNotFound"
            headers = (
                {"ETag": hashlib.md5(content).hexdigest()} if found else {"X-Error-Code": lacking}
            )
            for key, value in (
                headers | {"X-Repo-Commit": "0" * 40, "Content-Length": len(content)}
            ).items():
                self.send_header(key, str(value))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    return server
