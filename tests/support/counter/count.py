"""A workload without torch. Each rank counts, saves as it goes, and saves again on SIGTERM."""

import json
import os
import signal
import sys
import time
from pathlib import Path

VERSION = "as launched"
signals = []  # a threading.Event could deadlock, if a second signal came during the first
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
results, rank = Path(os.environ["IMAGENET18_RESULTS"]), os.environ["RANK"]
data = Path(os.environ.get("IMAGENET18_DATA", "/nowhere"))
path = results / f"ranks/{rank}.json"
state = {
    "count": json.loads(path.read_text())["count"] if path.exists() else 0,
    "attempt": int(os.environ["IMAGENET18_ATTEMPT"]),
    "found": sorted(file.name for file in results.glob("ranks/*.json")),
    "data": {str(f.relative_to(data)): f.read_text() for f in data.rglob("*") if f.is_file()},
    "env": {name: os.environ.get(name) for name in ("GREETING", "NCCL_RINGS")},
    "argv": sys.argv[1:],
    "version": VERSION,
}
if data.is_file():
    state["data"] = {data.name: data.read_text()}


def save(**more):
    path.parent.mkdir(exist_ok=True)
    path.with_suffix(".tmp").write_text(json.dumps(state | more))
    path.with_suffix(".tmp").replace(path)


save()
print(f"counting from {state['count']} in attempt {state['attempt']}", os.environ.get("TOKEN", ""))
if sys.argv[1:2] == ["fail"] and rank == "1":
    sys.exit(f"rank 1 gives up {os.environ.get('TOKEN', '')}")
while sys.argv[1:2] != ["once"] and not signals:
    time.sleep(0.2)
    state["count"] += 1
    save()
if signals:
    time.sleep(0.5)  # saving takes time
    save(saved=True)
    print("saved on SIGTERM")
