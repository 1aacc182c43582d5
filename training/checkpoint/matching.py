"""Matches a state dict to a model, whatever prefix its names have, and finds that model."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from imagenet18 import bundle
from imagenet18.errors import UsageError
from imagenet18.recipe.architectures import TIMM_PREFIX, is_users, listed
from imagenet18.recipe.schedule import MIN_BATCH
from training.data.names import some
from training.models import create_model

_OPTIONAL = "num_batches_tracked"  # older weights lack it
_LARGEST_HEAD_MILLIONS = 8


class MismatchError(UsageError):
    pass


class Match(NamedTuple):
    arch: str
    tensors: dict[str, Tensor]  # under the model's own names
    outputs: int | None  # None if the head is missing, or of another build
    unused: list[str]
    prefix: str = ""


@cache
def outline(arch: str, classes: int) -> nn.Module:
    """Builds a model for its names and shapes, and where it can, without its values."""
    if not is_users(arch):
        with suppress(RuntimeError), torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return create_model(arch, classes).eval()
    return create_model(arch, classes).eval()


def head_names(arch: str) -> dict[str, int]:
    """Returns the tensors that grow with the number of classes, each with the axis that does."""
    two, three = (outline(arch, classes).state_dict() for classes in (2, 3))
    return {
        name: axis
        for name, tensor in two.items()
        for axis, length in enumerate(tensor.shape)
        if length != three[name].shape[axis]
    }


def match(weights: Mapping[str, Tensor], arch: str, origin: str) -> Match:
    """Raises MismatchError unless all of the model but its head is in `weights`."""
    first = next(iter(outline(arch, 2).state_dict()))
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(first)]
    problems = []
    for prefix in sorted(prefixes, key=lambda each: ("ema" in each.lower(), len(each), each)):
        try:
            return _match_under(prefix, weights, arch)
        except MismatchError as error:
            problems.append(error.problem)
    problem = problems[0] if problems else f"it lacks {first}, and holds {contents(weights)}"
    raise MismatchError(f"{origin} does not fit {arch}: {problem}", "check --arch")


def identify(weights: Mapping[str, Tensor], hints: list[str], origin: str) -> Match:
    """Finds the model: one that `hints` name, or else any but timm's with these shapes."""
    troubles = []
    for arch in _candidates(weights, hints):
        try:
            return match(weights, arch, origin)
        except MismatchError:
            continue
        except UsageError as error:  # timm is missing, or has no such model
            troubles.append(f"{error.problem}, ")
    raise UsageError(
        f"{origin} fits no model that is known by its shapes: "
        f"{''.join(troubles[-1:])}it holds {contents(weights)}",
        "name the model, with --arch timm:NAME, or --code DIR --arch MODULE:FUNCTION",
    )


def with_renamed_head(found: Match, weights: Mapping[str, Tensor]) -> Match | None:
    """Takes the unused tensors for the head, if they are one linear layer that fits."""
    ours, theirs = sorted(head_names(found.arch)), found.unused
    for layer in (ours, theirs):
        if [name.rpartition(".")[2] for name in layer] != ["bias", "weight"]:
            return None
    bias, weight = (weights[name] for name in theirs)
    if weight.shape[1:] != outline(found.arch, 2).state_dict()[ours[1]].shape[1:]:
        return None
    return Match(found.arch, found.tensors | {ours[0]: bias, ours[1]: weight}, len(bias), [])


def contents(weights: Mapping[str, Tensor]) -> str:
    shown = [f"{name} {list(tensor.shape)}" for name, tensor in weights.items()]
    return f"{len(weights):,} tensors, from {shown[0]} to {shown[-1]}"


def _candidates(weights: Mapping[str, Tensor], hints: list[str]) -> Iterator[str]:
    # A file's word is never taken for MODULE:FUNCTION.
    for hint in hints:
        if not re.fullmatch(r"\w[\w.-]*", hint, re.ASCII):
            continue
        name = hint.partition(".")[0]
        yield from [name] if name in listed() else []
        yield from dict.fromkeys([TIMM_PREFIX + hint, TIMM_PREFIX + name])
    millions = sum(tensor.numel() for tensor in weights.values()) / 1e6
    sizes = {name: model.million_parameters for name, model in listed().items()}
    small_enough = [name for name in sizes if sizes[name] <= millions + _LARGEST_HEAD_MILLIONS]
    ordered = sorted(small_enough, key=lambda name: abs(sizes[name] - millions))
    yield from dict.fromkeys([*ordered, *bundle.module_names("models")])


def _match_under(prefix: str, weights: Mapping[str, Tensor], arch: str) -> Match:
    shapes = {name: tensor.shape for name, tensor in outline(arch, 2).state_dict().items()}
    found = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
    head = head_names(arch)
    body = [name for name in shapes if name not in head and not name.endswith(_OPTIONAL)]
    if missing := [name for name in body if name not in found]:
        raise MismatchError(f"it lacks {some(missing, 3)}")
    if odd := next((name for name in body if found[name].shape != shapes[name]), None):
        raise MismatchError(f"its {odd} is {list(found[odd].shape)}, not {list(shapes[odd])}")
    # More tensors in the model's own modules mean a deeper model, unless they are in its head.
    modules = {name.partition(".")[0] for name in body} - {name.partition(".")[0] for name in head}
    if extra := [n for n in found if n not in shapes and n.partition(".")[0] in modules]:
        raise MismatchError(f"it also has {some(extra, 3)}")
    outputs = _outputs(found, shapes, head)
    tensors = {k: v for k, v in found.items() if k in shapes and (outputs or k not in head)}
    unused = weights.keys() - {prefix + name for name in tensors}
    return Match(arch, tensors, outputs, sorted(unused), prefix)


def _outputs(
    found: Mapping[str, Tensor], shapes: Mapping[str, torch.Size], head: dict[str, int]
) -> int | None:
    counts = set()
    for name, axis in head.items():
        shape = list(found[name].shape) if name in found else []
        if len(shape) != len(shapes[name]):
            return None
        counts.add(shape[axis])
        shape[axis] = shapes[name][axis]
        if shape != list(shapes[name]):
            return None
    return counts.pop() if len(counts) == 1 else None


@torch.no_grad()
def shape_problem(model: nn.Module, height: int, width: int) -> str:
    """Returns why the model cannot take images of this shape, or "" if it can."""
    images = next(model.parameters()).new_zeros(MIN_BATCH, 3, height, width)
    try:
        logits = model(images)
    except NotImplementedError:  # an operator with no meta kernel says nothing of sizes
        return ""
    except (RuntimeError, AssertionError, ValueError) as error:
        return str(error).partition("\n")[0] or type(error).__name__
    if not isinstance(logits, torch.Tensor):
        raise UsageError("the model returns more than logits", "choose another model")
    return ""
