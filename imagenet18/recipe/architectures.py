"""The models that `--arch` names, and what each can honour. Needs no torch.

architectures.txt lists the known ones, so that a wrong setting is refused before anything is
rented. The `check_model` tool tries any other, where torch is installed.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from imagenet18 import bundle
from imagenet18.documents import Value
from imagenet18.errors import UsageError
from imagenet18.recipe.schedule import DataPhase

TIMM_PREFIX = "timm:"
# Settings that change the model, each with the models that it is for.
MODEL_SETTINGS = {
    "init_bn0": "ResNets",
    "blurpool": "torchvision's models with strided convolutions",
}


@dataclass(frozen=True)
class Architecture:
    name: str
    gmacs: float  # billions of multiply-adds for one image of 224 px
    megabytes: float  # of memory traffic, to train on that image in fp16
    million_parameters: float
    min_size: int
    fixed_size: bool  # it takes squares of `min_size` and nothing else
    settings: tuple[str, ...]  # those of MODEL_SETTINGS that it honours


@cache
def listed() -> dict[str, Architecture]:
    lines = Path(__file__).with_suffix(".txt").read_text().splitlines()
    models = [_read_row(line) for line in lines if not line.startswith("#")]
    return {model.name: model for model in models}


def _read_row(line: str) -> Architecture:
    name, gmacs, megabytes, parameters, size, *settings = line.split()
    return Architecture(
        name=name,
        gmacs=float(gmacs),
        megabytes=float(megabytes),
        million_parameters=float(parameters),
        min_size=int(size.lstrip("=")),
        fixed_size=size.startswith("="),
        settings=tuple(settings),
    )


def read_arch(value: Value) -> str:
    """Reads a model's name. timm's are checked only for their form."""
    name = value.strip().lower() if isinstance(value, str) else ""
    if isinstance(value, str) and is_users(value.strip()):
        return value.strip()
    known = {*listed(), *bundle.module_names("models")}
    if name in known or re.fullmatch(rf"{TIMM_PREFIX}\w[\w.-]*", name, re.ASCII):
        return name
    example = ", ".join(get_close_matches(name, known, 3, 0.5)) or "resnet50"
    raise ValueError(
        f"a built-in model or torchvision's, such as {example}; MODULE:FUNCTION; or timm:NAME"
    )


def is_users(arch: str) -> bool:
    """True for MODULE:FUNCTION, which names a model in the user's own code."""
    module, _, function = arch.partition(":")
    return module.lower() != "timm" and all(map(str.isidentifier, [*module.split("."), function]))


def honours(arch: str, setting: str) -> bool:
    return arch in listed() and setting in listed()[arch].settings


def check_sizes(arch: str, phases: Iterable[DataPhase]) -> None:
    """Raises if a listed model cannot take the images of one of the phases."""
    if not (model := listed().get(arch)):
        return
    fix = f"add the trainer flag --size {model.min_size}, or give a schedule with other sizes"
    for phase in phases:
        for size in (phase.size, phase.val_size or phase.size):
            if size < model.min_size or (model.fixed_size and size != model.min_size):
                takes = "only" if model.fixed_size else "at least"
                raise UsageError(
                    f"{arch} takes {takes} {model.min_size} px, "
                    f"and epoch {phase.start} has {size} px",
                    fix,
                )
        if model.fixed_size and phase.rect_val:
            raise UsageError(
                f"{arch} takes only squares, and epoch {phase.start} has rect_val", fix
            )
