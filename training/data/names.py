"""Tells images from system files by their names, and names and orders classes."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_IMAGE = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|p[pg]m)$", re.IGNORECASE)
_UNREADABLE_IMAGE = re.compile(r"\.(hei[cf]|avif|jxl|jp2|dcm|cr[23]|nef|dng)$", re.IGNORECASE)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "lost+found")


def has_image_extension(text: str) -> bool:
    return bool(_IMAGE.search(text))


def is_image(name: str) -> bool:
    return not is_litter(name) and has_image_extension(name)


def is_unreadable_image(name: str) -> bool:
    return bool(_UNREADABLE_IMAGE.search(name))


def class_name(folder: str) -> str:
    """Normalises a name, since macOS and Linux encode accented letters differently."""
    return unicodedata.normalize("NFC", folder)


def respelled(classes: list[str], like: list[str]) -> list[str]:
    """Spells each class as `like` does, where only letter case or the word separator differs."""

    def fold(name: str) -> str:
        return re.sub(r"[_-]", " ", class_name(name).casefold())

    spelling = {fold(name): name for name in like}
    unambiguous = len(spelling) == len(like) and len(set(map(fold, classes))) == len(classes)
    return [spelling.get(fold(name), name) for name in classes] if unambiguous else classes


def in_label_order(classes: Iterable[str]) -> list[str]:
    names = sorted(classes)
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def some(names: Iterable[str], most: int = 5) -> str:
    listed = sorted(names)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def is_imagenet(english_names: list[str]) -> bool:
    return len(english_names) == 1000 and str(english_names[0]).startswith("tench")


@cache
def imagenet_classes() -> list[str]:
    """Returns ImageNet-1k's WordNet ids, in the order of their standard labels."""
    lines = Path(__file__).with_name("wordnet.txt").read_text().splitlines()
    return [f"n{int(n):08d}" for line in lines if not line.startswith("#") for n in line.split()]
