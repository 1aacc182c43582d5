"""Layouts in tar files: the official archives, WebDataset shards, and the Hub's old ones."""

import io
import json
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import groupby, islice
from typing import IO, NamedTuple

from imagenet18.errors import UsageError
from imagenet18.text import warn
from training.data import names
from training.data.classes import parse_split_name
from training.data.names import imagenet_classes
from training.data.trees import Tree
from training.packing.archives import TAR_ERRORS, naming_damage, open_member, tar_members
from training.packing.layout import SHARD_STEM, Layout, Sample, Source

WORDNET_ID = re.compile(r"(?<![a-z\d])n\d{8}(?!\d)")
_LABEL_FIELDS = ("cls", "cls2", "class", "index")  # WebDataset decodes these as integers
_PROBED_MEMBERS = 20


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes]]

    def sample(self, archive: str, key: str) -> Sample:
        return Sample(f"{archive}/{self.name}", key, self.size, partial(_read, self.open))


def official(source: Source) -> Layout | None:
    if not (archives := source.splits(r"ILSVRC2012_img_{}\.tar")):
        return None
    devkits = source.matching(r"ILSVRC2012_devkit_t12\.tar(\.gz)?")
    if not (devkits := devkits + source.matching(r"data/meta\.mat")):
        fix = "put ILSVRC2012_devkit_t12.tar.gz beside them"
        raise UsageError("the validation archive has no labels without the devkit", fix)
    tree, devkit = source.tree, devkits[0]
    train, validation = ("".join(archives[split][:1]) for split in ("train", "validation"))
    labels = _devkit_labels(tree, devkit)

    def training() -> Iterator[Sample]:
        """Yields the training images. The archive holds a tar for each class."""
        for inner in _members(tree, train):
            if inner.name.endswith(".tar") and (key := WORDNET_ID.search(inner.name)):
                members = _members_of(inner.open(), f"{tree.where(train)}/{inner.name}")
                for image in _images(members):
                    yield image.sample(f"{train}/{inner.name}", key[0])

    def validating() -> Iterator[Sample]:
        """Yields the validation images. The archive is unordered, so names give the numbers."""
        for image in _images(_members(tree, validation)):
            number = re.search(r"_(\d+)\.\w+$", image.name)
            if not number or not 1 <= int(number[1]) <= len(labels):
                raise UsageError(f"the devkit has no label for {image.name}", "use the 2012 devkit")
            yield image.sample(validation, labels[int(number[1]) - 1])

    def samples(split: str) -> Iterator[Sample]:
        return training() if split == "train" else validating()

    return _layout(
        "the official archives", tree, samples, [*filter(None, [train, validation]), devkit]
    )


def webdataset(source: Source) -> Layout | None:
    extension = r"\.(tar|tar\.gz|tgz)"
    pattern, unsplit = SHARD_STEM + extension, r"[^/]*" + extension
    # Archives of class folders have the same names, and no file of a label beside each image.
    with_image, with_label = set[str](), set[str]()
    for member in _first_members(source, pattern, unsplit):
        key, field = _key_and_field(member.name)
        if names.has_image_extension(f".{field}"):
            with_image.add(key)
        elif field.rpartition(".")[2] in _LABEL_FIELDS or (
            field == "json" and _is_webdataset_json(member)
        ):
            with_label.add(key)
    if with_image.isdisjoint(with_label):
        return None
    if not (shards := source.splits(pattern, unsplit)):
        return None
    tree, warn_once = source.tree, cache(warn)

    def samples(split: str) -> Iterator[Sample]:
        for shard in shards[split]:
            for key, fields in _records(tree, shard):
                place = f"{key} in {tree.where(shard)}"
                labelled = _labelled(fields, place)
                if not labelled and not fields.keys().isdisjoint(_LABEL_FIELDS):
                    warn_once(f"Warning: {place} has no image, only: {names.some(fields)}")
                for field, label in labelled.items():
                    if hint := WORDNET_ID.search(key):
                        layout.class_names[label] = hint[0]
                    image = fields[field]
                    yield Sample(f"{shard}/{key}.{field}", label, len(image), partial(bytes, image))

    files = [*shards["train"], *shards["validation"]]
    layout = _layout("WebDataset shards", tree, samples, files)
    if "imagenet1k" in files[0].lower():
        layout.class_names |= {str(label): name for label, name in enumerate(imagenet_classes())}
    return layout


def suffixed(source: Source) -> Layout | None:
    """Reads tars where a name ends in its class: ILSVRC2012_val_00033334_n02106550.JPEG."""
    pattern = r"{}_images(_\d+)?\.tar\.gz"
    first = _first_members(source, pattern)
    if not any(WORDNET_ID.search(posixpath.basename(member.name)) for member in first):
        return None
    if not (archives := source.splits(pattern)):
        return None
    tree = source.tree

    def samples(split: str) -> Iterator[Sample]:
        for archive in archives[split]:
            for image in _images(_members(tree, archive)):
                if not (keys := WORDNET_ID.findall(image.name)):
                    place = tree.where(archive)
                    raise UsageError(f"{image.name} in {place} has no class in its name")
                yield image.sample(archive, keys[-1])

    files = [*archives["train"], *archives["validation"]]
    return _layout("Hugging Face's archives", tree, samples, files)


def _first_members(source: Source, pattern: str, unsplit: str = "") -> Iterator[_Member]:
    shards = [shard for group in source.shards(pattern, unsplit).values() for shard in group]
    members = _members(source.tree, shards[0]) if shards else iter([])
    return islice(members, _PROBED_MEMBERS)


def _is_webdataset_json(member: _Member) -> bool:
    """True for a sample's JSON, and false for one beside an image in a class folder."""
    if not (folders := member.name.removeprefix("./").split("/")[:-1]):
        return True
    under_a_split = any(map(parse_split_name, folders[:-1]))
    return not under_a_split and _json_label(_read(member.open)) not in (None, folders[-1])


def _json_label(content: bytes) -> str | None:
    with suppress(KeyError, ValueError, TypeError):
        label = json.loads(content)["label"]
        if isinstance(label, int | str):
            return str(label)
    return None


def _key_and_field(name: str) -> tuple[str, str]:
    """Splits a path as WebDataset does, at the first dot of its last part."""
    folder, base = posixpath.split(name)
    stem, _, field = base.partition(".")
    return posixpath.join(folder, stem), field.lower()


def _records(tree: Tree, shard: str) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Groups neighbouring files with one key into a record."""
    for key, members in groupby(_members(tree, shard), lambda m: _key_and_field(m.name)[0]):
        yield key, {_key_and_field(member.name)[1]: _read(member.open) for member in members}


def _labelled(fields: dict[str, bytes], place: str) -> dict[str, str]:
    """Returns the fields of a record's images, each with its label."""
    labels = {}  # by what their fields have before the extension
    for field, content in fields.items():
        prefix, _, kind = field.rpartition(".")
        if kind in _LABEL_FIELDS and content.strip().isdigit():
            labels[prefix] = str(int(content))
    if not labels and (label := _json_label(fields.get("json", b""))):
        labels[""] = label
    images = [field for field in fields if names.has_image_extension(f".{field}")]
    # Beside jpg and cls, seg.png is a mask. But cat.1.jpg and cat.1.cls are a sample of their own.
    by_prefix = {field.rpartition(".")[0]: field for field in reversed(images)}
    paired = {by_prefix[at]: label for at, label in labels.items() if at in by_prefix}
    if paired and (len(labels) == 1 or len(paired) == len(by_prefix)):
        return paired
    if len(images) == len(labels) == 1:
        return {images[0]: next(iter(labels.values()))}
    if not images:
        return {}
    problem = "no label for each of its images" if labels else "no .cls label that is a number"
    raise UsageError(
        f"{place} has {problem}; its fields are {names.some(fields, 8)}",
        "write each sample as KEY.jpg and KEY.cls, which holds the class's number",
    )


def _images(members: Iterator[_Member]) -> Iterator[_Member]:
    return (member for member in members if names.is_image(member.name))


def _layout(
    kind: str, tree: Tree, samples: Callable[[str], Iterator[Sample]], files: list[str]
) -> Layout:
    return Layout(kind, tree, samples, sum(tree.stamp(file)[0] for file in files), lambda: files)


def _devkit_labels(tree: Tree, devkit: str) -> list[str]:
    """Reads the devkit's labels. Its ids are not in label order, so meta.mat maps them."""
    from scipy.io import loadmat

    wanted = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
    if devkit.endswith(wanted[0]):  # it has been unpacked
        found = {n: _read(partial(tree.open, devkit.removesuffix(wanted[0]) + n)) for n in wanted}
    else:
        members = ((posixpath.basename(name), opener) for name, _, opener in _members(tree, devkit))
        found = {name: _read(opener) for name, opener in members if name in wanted}
    try:
        synsets = loadmat(io.BytesIO(found[wanted[0]]), squeeze_me=True)["synsets"]
        wordnet = {int(synset[0]): str(synset[1]) for synset in synsets}
        return [wordnet[int(number)] for number in found[wanted[1]].split()]
    except Exception as error:
        problem = f"{tree.where(devkit)} is not a whole 2012 devkit ({error!r})"
        raise UsageError(problem, "download ILSVRC2012_devkit_t12.tar.gz again") from error


def _members(tree: Tree, path: str) -> Iterator[_Member]:
    with tree.open(path) as file:
        yield from _members_of(file, tree.where(path))


def _members_of(file: IO[bytes], origin: str) -> Iterator[_Member]:
    with naming_damage(origin), tarfile.open(fileobj=file) as archive:
        for member in tar_members(archive):
            parts = member.name.removeprefix("./").split("/")
            if member.isfile() and not any(map(names.is_litter, parts)):
                yield _Member(member.name, member.size, partial(open_member, archive, member))


def _read(opener: Callable[[], IO[bytes]]) -> bytes:
    try:
        with opener() as file:
            return file.read()
    except TAR_ERRORS:
        return b""  # the walk through the archive comes to the same place next, and names it
