"""How long the command line takes to answer, against importing only what it must.

python -m benchmarks.startup
"""

import compileall
import statistics
import subprocess
import sys
import time

import imagenet18

ALLOWED_RATIO = 3
COMMANDS = {
    "imports alone": ["-c", "import typer, rich.table, yaml"],
    "--help": ["-m", "imagenet18", "--help"],
    "launch --dry-run": ["-m", "imagenet18", "launch", "--dry-run", "--machines", "16"],
}


def seconds(arguments: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


if __name__ == "__main__":
    # The libraries have their bytecode, as everything does that pip installs.
    compileall.compile_dir(imagenet18.__path__[0], quiet=1)
    rounds = [[seconds(arguments) for arguments in COMMANDS.values()] for _ in range(15)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, median in zip(COMMANDS, medians, strict=True):
        print(f"{name:<18}{median * 1000:6.0f} ms  {median / medians[0]:.2f} x")
    sys.exit(max(medians) > ALLOWED_RATIO * medians[0])
