"""Shorthand for runs of the torch-free script in counter/."""

import json
from pathlib import Path

from imagenet18.formats.job import Job, NodeSpec
from tests.support.cli import ROOT, wait_for

CODE = ROOT / "tests/support/counter"
SCRIPT = ["--code", CODE, "--script", "count.py"]


def local(machines=1, *options):
    return ["launch", "--provider", "local", "--machines", machines, *SCRIPT, *options]


def rented(machines=1, *options):
    fleet = ["--instance-type", "g4dn.xlarge", "--machines", machines, "--yes"]
    return ["launch", *fleet, "--max-cost", 5, *SCRIPT, *options]


def one_node_job():
    return Job("id", 1, [NodeSpec("python")], token="token")


def shell_job(folder, line, machines=1, env=None, **fields):
    """Returns a job whose workers are a line of shell, in place of torch's launcher."""
    (folder / "workers.sh").write_text(f"#!/bin/sh\n{line}\n")
    (folder / "workers.sh").chmod(0o755)
    node = NodeSpec(str(folder / "workers.sh"), env or {})
    return Job("id", machines, [node], token="token", master_addr="127.0.0.1", **fields)


def saved(status, rank=0):
    return json.loads(Path(status["results"], f"ranks/{rank}.json").read_text())


def wait_until_counting(cli, machines=1, attempt=1, run="imagenet"):
    """Waits for a local run's ranks, without starting a command for each look."""
    for node in range(machines):
        log = cli.node_folder(f"{run}-{machines}", node) / f"results/node-{node}.log"
        wait_for(lambda log=log: log.exists() and f"in attempt {attempt}" in log.read_text())
