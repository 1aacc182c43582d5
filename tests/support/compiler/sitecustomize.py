"""In a node's Python: stands in for torch's launcher, "compiles" one file, and fails."""

import os
import sys
from pathlib import Path

if "--node_rank=0" in sys.orig_argv:
    folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    folder.mkdir(parents=True, exist_ok=True)
    found = len(list(folder.iterdir()))
    (folder / f"kernel-{found}").touch()
    print("the cache had", found, flush=True)
    os._exit(1)
if "; import torch," in " ".join(sys.orig_argv):  # the node's check
    os._exit(0)
