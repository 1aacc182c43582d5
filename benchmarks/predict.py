"""Do `predict`, `eval` and ONNX Runtime agree on each image, and is `predict`'s memory flat?

PHOTOS holds ImageNet photographs in folders named by WordNet id, one to a class.

python -m benchmarks.predict PHOTOS MODEL...
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from torchvision import transforms

from benchmarks.common import imagenet18

COPIES, ALLOWED_GROWTH = 10, 1.05


def onnx_answers(path, images):
    """Preprocesses with torchvision, from the export's JSON alone."""
    about = json.loads(Path(f"{path}.json").read_text())
    steps = about["preprocessing"]
    prepare = transforms.Compose(
        [
            transforms.Resize(steps["resize_short_side"]),
            transforms.CenterCrop(steps["centre_crop"]),
            transforms.ToTensor(),
            transforms.Normalize(steps["mean"], steps["std"]),
        ]
    )
    session = onnxruntime.InferenceSession(path)
    for start in range(0, len(images), 7):
        batch = np.stack([prepare(Image.open(p).convert("RGB")) for p in images[start : start + 7]])
        yield from (about["classes"][n] for n in session.run(None, {"images": batch})[0].argmax(1))


def agree(scratch, photos, model):
    found = imagenet18(scratch, "predict", model, photos)["predictions"]
    images, ours = [each["path"] for each in found], [each["top"][0]["class"] for each in found]
    imagenet18(scratch, "export", model, "-o", scratch / "model.onnx")
    with_onnx = sum(
        a == b for a, b in zip(ours, onnx_answers(scratch / "model.onnx", images), strict=True)
    )
    # With predict's answers as the labels, each of eval's hits is an agreement.
    table = "".join(
        f"{Path(image).name},{name}\n" for image, name in zip(images, ours, strict=True)
    )
    (scratch / "answers.csv").write_text(table)
    scores = imagenet18(
        scratch, "eval", model, "--data", photos, "--labels", scratch / "answers.csv"
    )
    right = sum(Path(image).parent.name == name for image, name in zip(images, ours, strict=True))
    print(
        f"{model}: of {len(images)} images, {right} are right; eval agrees on "
        f"{scores['top1_hits']}, and ONNX Runtime on {with_onnx}",
        flush=True,
    )
    return with_onnx == scores["top1_hits"] == len(images)


def peak_megabytes(model, *paths):
    """Returns the largest resident size of the command or its child."""
    argv = [sys.executable, "-m", "imagenet18", "predict", model, *paths, "--json"]
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1024


if __name__ == "__main__":
    photos, *models = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        agreed = [agree(Path(folder), photos, model) for model in models]
    once, many = (peak_megabytes(models[0], *[photos] * copies) for copies in (1, COPIES))
    print(f"peak memory: {once:.0f} MB, and {many:.0f} MB for {COPIES} times the images")
    sys.exit(not all(agreed) or many > ALLOWED_GROWTH * once)
