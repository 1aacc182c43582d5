"""Layouts in tar files: the official archives, WebDataset shards, and the Hub's old ones."""

import io
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import IO, NamedTuple

from imagenet18.errors import UsageError
from training.data import names
from training.data.trees import Tree
from training.data.wordnet import imagenet_classes
from training.packing.download import Download
from training.packing.layout import Layout, Sample

WORDNET_ID = re.compile(r"(?<![a-z\d])n\d{8}(?!\d)")


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes]]

    def sample(self, archive: str, key: str) -> Sample:
        return Sample(f"{archive}/{self.name}", key, self.size, partial(_read, self.open))


def official(download: Download) -> Layout | None:
    if not (archives := download.splits(r"ILSVRC2012_img_{}\.tar")):
        return None
    devkits = download.matching(r"ILSVRC2012_devkit_t12\.tar(\.gz)?")
    if not (devkits := devkits + download.matching(r"data/meta\.mat")):
        fix = "put ILSVRC2012_devkit_t12.tar.gz beside them"
        raise UsageError("the validation archive has no labels without the devkit", fix)
    tree, devkit = download.tree, devkits[0]
    train, validation = archives["train"][0], archives["validation"][0]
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

    return _layout("the official archives", tree, samples, [train, validation, devkit])


def webdataset(download: Download) -> Layout | None:
    if not (shards := download.splits(r"([^/]*[-_])?{}[-_/]\d+\.tar")):
        return None
    tree = download.tree

    def samples(split: str) -> Iterator[Sample]:
        for shard in shards[split]:
            for key, parts in _records(tree, shard):
                if not (kind := next((k for k in parts if names.is_image(f"x.{k}")), None)):
                    continue
                if not (digits := parts.get("cls", b"").strip()).isdigit():
                    raise UsageError(f"{key} in {tree.where(shard)} has no .cls label")
                label = str(int(digits))
                image = parts[kind]
                if hint := WORDNET_ID.search(key):
                    layout.class_names[label] = hint[0]
                yield Sample(f"{shard}/{key}.{kind}", label, len(image), partial(bytes, image))

    layout = _layout("WebDataset shards", tree, samples, [*shards["train"], *shards["validation"]])
    if "imagenet1k" in shards["train"][0].lower():
        layout.class_names |= {str(label): name for label, name in enumerate(imagenet_classes())}
    return layout


def suffixed(download: Download) -> Layout | None:
    """Reads tars where a name ends in its class: ILSVRC2012_val_00033334_n02106550.JPEG."""
    if not (archives := download.splits(r"{}_images(_\d+)?\.tar\.gz")):
        return None
    tree = download.tree

    def samples(split: str) -> Iterator[Sample]:
        for archive in archives[split]:
            for image in _images(_members(tree, archive)):
                if not (keys := WORDNET_ID.findall(image.name)):
                    place = tree.where(archive)
                    raise UsageError(f"{image.name} in {place} has no class in its name")
                yield image.sample(archive, keys[-1])

    files = [*archives["train"], *archives["validation"]]
    return _layout("Hugging Face's archives", tree, samples, files)


def _records(tree: Tree, shard: str) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Groups a WebDataset's neighbouring files with one stem into a record, by suffix."""
    for stem, members in groupby(_members(tree, shard), lambda m: posixpath.splitext(m.name)[0]):
        yield stem, {m.name.rpartition(".")[2].lower(): _read(m.open) for m in members}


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
    def opener(member: tarfile.TarInfo) -> IO[bytes]:
        return archive.extractfile(member) or io.BytesIO()

    try:
        with tarfile.open(fileobj=file) as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it would keep them all
                parts = member.name.removeprefix("./").split("/")
                if member.isfile() and not any(map(names.is_litter, parts)):
                    yield _Member(member.name, member.size, partial(opener, member))
            # tarfile takes a download that stopped between two files for a whole one.
            archive.fileobj.seek(archive.offset)
            if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise UsageError(
            f"{origin} is cut short or damaged: {error}", "download it again"
        ) from error


def _read(opener: Callable[[], IO[bytes]]) -> bytes:
    try:
        with opener() as file:
            return file.read()
    except (tarfile.TarError, EOFError, zlib.error):
        return b""  # the walk through the archive comes to the same place next, and names it
