"""What does compressing gradients cost in accuracy? Fashion-MNIST, once for each way.

python -m benchmarks.compression
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.fashion_mnist import train, write_folders
from imagenet18.recipe.settings import COMPRESSIONS

ALLOWED_POINTS = 0.7

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data, top1 = write_folders(Path(folder, "data")), {}
        for compress in COMPRESSIONS:
            status = train(Path(folder), data, "--compress", compress)
            top1[compress] = status["top1"]
            print(
                f"{compress:<14} top-1 {status['top1']:.2f}%, in {status['seconds']:.0f} s",
                flush=True,
            )
    sys.exit(any(abs(score - top1["none"]) > ALLOWED_POINTS for score in top1.values()))
