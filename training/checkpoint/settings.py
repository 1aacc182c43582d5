"""Reads what another program's checkpoint says beside its weights: the classes and the input."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from imagenet18.text import warn
from training.data.wordnet import is_imagenet

# Where training scripts, Lightning and OpenMMLab keep their settings.
_SECTIONS = ("args", "hyper_parameters", "hparams", "config", "cfg", "meta", "dataset_meta")
_DEPTH = 2
_CLASS_KEYS = (
    *("class_to_idx", "idx_to_class", "id2label", "label2id", "classes", "CLASSES"),
    *("class_names", "label_names", "labels", "names", "categories"),
)
_SIZES = range(16, 500)  # a larger input_size may count a head's features


def read_settings(content: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    """Returns any class names, normalisation, blur and image size, and `hints`: model names."""
    sections = list(_sections(content, 0))

    def values(*keys: str) -> list[Any]:
        return [each[key] for each in sections for key in keys if each.get(key) is not None]

    found: dict[str, Any] = {"hints": [n for n in values("model", "arch") if isinstance(n, str)]}
    if (means := values("mean")) and (stds := values("std")):
        mean, std = _per_channel(means[0]), _per_channel(stds[0])
        if mean and std and min(std) > 0:
            found |= {"mean": mean, "std": std}
        else:
            warn(f"Warning: the mean and std in {origin} are not used: each needs 3 values, 0 to 1")
    if any(value is True for value in values("blurpool")):
        found["blurpool"] = True
    sizes = values("img_size", "image_size", "input_size")
    if size := next((n for n in sizes if isinstance(n, int) and n in _SIZES), None):
        found["input_size"] = size
    classes = next(filter(None, map(_class_names, values(*_CLASS_KEYS))), None)
    if classes and not is_imagenet(classes):
        found["class_names"] = classes
    return found


def _sections(content: Mapping[Any, Any], depth: int) -> Iterator[Mapping[Any, Any]]:
    yield content
    for value in map(content.get, _SECTIONS if depth < _DEPTH else ()):
        section = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
        yield from _sections(section, depth + 1) if section else ()


def _class_names(given: Any) -> list[str] | None:
    """Returns the outputs' names, from a list, or from a dict to or from their numbers."""
    if isinstance(given, list | tuple):
        given = dict(enumerate(given))
    if not isinstance(given, Mapping):
        return None
    numbers = [str(number) for number in range(len(given))]  # as text, since JSON's keys are
    for pairs in (given.items(), [(value, key) for key, value in given.items()]):
        by_number = {str(number): name for number, name in pairs if isinstance(name, str)}
        if by_number.keys() == set(numbers):
            return [by_number[number] for number in numbers]
    return None


def _per_channel(given: Any) -> tuple[float, ...] | None:
    values = given.flatten().tolist() if isinstance(given, Tensor) else given
    three = isinstance(values, list | tuple) and len(values) == 3
    if three and all(isinstance(each, int | float) and 0 <= each <= 1 for each in values):
        return tuple(round(float(each), 7) for each in values)  # 0.485 as fp32 is 0.48500001
    return None
