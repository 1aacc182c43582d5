"""Stops and kills a three-rank run at every kind of place, and compares the weights bit for bit.

python -m benchmarks.exact_resume
"""

import tempfile
from pathlib import Path

from tests.support.datasets import make_dataset
from tests.support.trainer import check_exact_resume

# Mid-epoch, in validation, inside keep_dl, either side of a change of size, and during a write.
# A kill before round 6 may come before any checkpoint is whole, and would test no resume.
PLACES = "stop-1,stop-5,stop-6,stop-8,stop-9,kill-6,kill-7,kill-8,kill-9,kill-11,tear-3"

if __name__ == "__main__":
    for flags in ([], ["--fp16"]):
        with tempfile.TemporaryDirectory() as folder:
            data = make_dataset(Path(folder, "data"))
            check_exact_resume(data, Path(folder), PLACES, "--arch", "resnet18", *flags)
        print(f"{'fp16' if flags else 'fp32'}: identical after each of {PLACES}", flush=True)
