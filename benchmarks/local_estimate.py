"""The estimate for a local run on Imagenette, after one earlier run, against the time it takes.

    python -m benchmarks.local_estimate IMAGENETTE

Each earlier run has a state folder of its own, so each estimate rests on that run alone. The demo
is like neither run, so after it `estimate` times some steps. Times are from a command to its exit.
"""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import imagenet18, table

QUICK = ("--schedule", "quick")
FINETUNE = ("--", "--pretrained", "timm/resnet18.a1_in1k")


def make_subset(data, folder):
    """Links 64 training and 16 validation photographs of each of five classes."""
    for split, count in (("train", 64), ("val", 16)):
        for source in sorted((data / split).iterdir())[:5]:
            (target := folder / split / source.name).mkdir(parents=True)
            for photo in sorted(source.iterdir())[:count]:
                (target / photo.name).symlink_to(photo)
    return folder


def local(home, command, data, *flags):
    return imagenet18(home, command, "--provider", "local", "--data", data, *flags)


def compare(data, scratch, name, flags, earlier):
    estimates = {}
    for number, (label, arguments) in enumerate(earlier.items()):
        local(home := scratch / f"{name}-{number}", "launch", *arguments)
        estimates[label] = local(home, "estimate", data, *flags)["seconds"]
    began = time.monotonic()
    local(scratch / name, "launch", data, *flags)
    took = time.monotonic() - began
    return [
        (name, label, f"{seconds:.0f}", f"{took:.0f}", f"{seconds / took - 1:+.0%}")
        for label, seconds in estimates.items()
    ]


def main(data, scratch):
    subset, short = make_subset(data, scratch / "subset"), ("--epochs", 2)
    demo = {"The demo": ("demo", "--machines", 2)}
    rows = compare(
        data,
        scratch,
        "quick",
        QUICK,
        {"320 of the images": (subset, *QUICK), "Two epochs": (data, *QUICK, *short), **demo},
    )
    earlier = {"320 of the images": (subset, *FINETUNE), **demo}
    rows += compare(data, scratch, "finetune", (*short, *FINETUNE), earlier)
    print("\n".join(table(["Run", "After", "Estimate, s", "Taken, s", "Error"], rows)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder))
