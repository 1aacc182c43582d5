"""Thins an archive of class folders until it is under a size, for a machine with a slow link.

    python -m benchmarks.thin PHOTOS.tgz THINNED.tgz [MEGABYTES]

Every class loses the same share of its training images. The validation images all stay.
"""

import sys
import tarfile
from collections import Counter
from pathlib import Path, PurePosixPath


def thin(source, target, most_bytes):
    share = min(1, most_bytes / source.stat().st_size)
    while _copy(source, target, share) > most_bytes:
        share *= 0.98 * most_bytes / target.stat().st_size


def _copy(source, target, share):
    seen = Counter()
    with tarfile.open(source) as whole, tarfile.open(target, "w:gz") as thinned:
        for member in filter(tarfile.TarInfo.isfile, whole):
            folder = PurePosixPath(member.name).parent
            seen[folder] += 1
            is_due = int(seen[folder] * share) > int((seen[folder] - 1) * share)
            if is_due or "train" not in folder.parts:
                thinned.addfile(member, whole.extractfile(member))
    return target.stat().st_size


if __name__ == "__main__":
    megabytes = float(sys.argv[3]) if sys.argv[3:] else 50
    thin(Path(sys.argv[1]), Path(sys.argv[2]), megabytes * 1e6)
