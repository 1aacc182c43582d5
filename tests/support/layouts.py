"""One small dataset, written in each of the forms in which people get ImageNet."""

import io
import json
import shutil
import tarfile
from collections import Counter

import numpy as np

from tests.support.datasets import COLOURS, picture
from training.packing.layout import ReadOptions
from training.packing.recognise import recognise

# Each class with its standard label and its id in the devkit, which is in another order.
CLASSES = {"n01440764": (0, 3), "n01751748": (65, 1), "n15075141": (999, 2)}


def _jpeg(colour, seed):
    file = io.BytesIO()
    picture(colour, seed, (90 + seed, 80)).save(file, "JPEG")
    return file.getvalue()


_COLOUR = dict(zip(CLASSES, COLOURS.values(), strict=True))
TRAIN = [(f"{c}_{n}", c, _jpeg(_COLOUR[c], n)) for c in CLASSES for n in range(4)]
VAL = [
    (f"ILSVRC2012_val_{n + 1:08}", c, _jpeg(_COLOUR[c], 9 + n))
    for n, c in enumerate([*CLASSES][::-1] * 2)
]


JPEG = TRAIN[0][2]


def images_in(root, *folders):
    for folder in folders:
        for name in "123":
            write(root / folder / f"{name}.jpg", JPEG)
    return str(root)


def counts(source, **options):
    """Returns the number of images in each class, for training and for validation."""
    layout = recognise(str(source), ReadOptions(**options))
    keys = [[sample.key for sample in layout.samples(split)] for split in ("train", "validation")]
    return tuple(Counter(layout.class_names.get(key, key) for key in each) for each in keys)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def tar(files, mode="w"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def folders(root):
    for split, images in (("Train", TRAIN), ("VALIDATION", VAL)):
        for name, wnid, jpeg in images:
            write(root / split / wnid / f"{name}.JPEG", jpeg)
    return root


def official(root):
    from scipy.io import savemat

    inner = [
        (f"{c}.tar", tar([(f"{n}.JPEG", j) for n, w, j in TRAIN[::-1] if w == c])) for c in CLASSES
    ]
    write(root / "ILSVRC2012_img_train.tar", tar(inner[::-1]))
    write(
        root / "ILSVRC2012_img_val.tar",
        tar([(f"{name}.JPEG", jpeg) for name, _, jpeg in VAL[::-1]]),
    )
    fields = [
        (name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")
    ]
    synsets = np.array(
        [(ids[1], c, "", "", 0) for c, ids in CLASSES.items()] + [(4, "n00001740", "", "", 3)],
        fields,
    )
    savemat(meta := io.BytesIO(), {"synsets": synsets})
    truth = "".join(f"{CLASSES[wnid][1]}\n" for _, wnid, _ in VAL).encode()
    data = {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth}
    members = [(f"ILSVRC2012_devkit_t12/data/{name}", content) for name, content in data.items()]
    write(root / "ILSVRC2012_devkit_t12.tar.gz", tar(members, "w:gz"))
    return root


SOLUTION = "ImageId,PredictionString\n" + "".join(
    f"{n},{c} 1 2 3 4 {c} 5 6 7 8 \n" for n, c, _ in VAL[::-1]
)


def kaggle(root):
    images = root / "ILSVRC/Data/CLS-LOC"
    for name, wnid, jpeg in TRAIN:
        write(images / "train" / wnid / f"{name}.JPEG", jpeg)
        write(root / "ILSVRC/Annotations/CLS-LOC/train" / wnid / f"{name}.xml", b"<annotation/>")
    for name, _, jpeg in VAL:
        write(images / "val" / f"{name}.JPEG", jpeg)
        write(images / "test" / f"{name.replace('val', 'test')}.JPEG", jpeg)
    write(root / "LOC_val_solution.csv", SOLUTION.encode())
    return root


def kaggle_zip(root):
    name = shutil.make_archive(
        root / "imagenet-object-localization-challenge", "zip", kaggle(root / "x")
    )
    shutil.rmtree(root / "x")
    return name


def parquet(root):
    import pyarrow
    from pyarrow.parquet import write_table

    (root / "data").mkdir(parents=True)
    shards = {
        "train-00000-of-00002": TRAIN[::2],
        "train-00001-of-00002": TRAIN[1::2],
        "validation-00000-of-00001": VAL,
    }
    for shard, images in (shards | {"test-00000-of-00001": VAL}).items():
        rows = [
            {
                "image": {"bytes": j, "path": f"{n}_{c}.JPEG"},
                "label": -1 if "test" in shard else CLASSES[c][0],
            }
            for n, c, j in images
        ]
        write_table(pyarrow.Table.from_pylist(rows), root / f"data/{shard}.parquet")
    return root


def webdataset(root):
    for shard, images in {
        "train-0000": TRAIN[1::2],
        "train-0001": TRAIN[::2],
        "validation-00": VAL,
    }.items():
        parts = [
            (f"{n}.{kind}", content)
            for n, c, jpeg in images
            for kind, content in (
                ("cls", b"%d" % CLASSES[c][0]),
                ("jpg", jpeg),
                ("json", json.dumps({}).encode()),
            )
        ]
        write(root / f"imagenet1k-{shard}.tar", tar(parts))
    return root


def old_hub(root):
    for archive, images in {"train_images_0": TRAIN, "val_images": VAL}.items():
        write(
            root / f"data/{archive}.tar.gz",
            tar([(f"{n}_{c}.JPEG", j) for n, c, j in images], "w:gz"),
        )
    return root


LAYOUTS = [folders, official, kaggle, kaggle_zip, parquet, webdataset, old_hub]
