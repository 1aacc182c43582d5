"""Starts a model from pretrained weights, with a head for the data's classes."""

import io
from typing import Any

import torch
from torch import nn

from training.checkpoint import files
from training.checkpoint.matching import head_names
from training.checkpoint.weights import Weights, load_weights, read_weights
from training.distributed.world import World

_HEAD_STD = 0.01


def as_checkpoint(weights: Weights) -> dict[str, Any]:
    """Returns the weights as a checkpoint that needs no other file, and has no optimiser."""
    named = {key: getattr(weights, key) for key in ("arch", "blurpool", "mean", "std")}
    content = {"model": weights.tensors, "classes": weights.classes, "input_size": weights.size}
    return {"format": files.FORMAT, "version": files.VERSION, **named, **content}


def load_pretrained(
    model: nn.Module, source: str, arch: str, classes: list[str], world: World
) -> None:
    """Loads the weights that rank 0 reads. Their head is kept only if it has these classes."""
    sent = io.BytesIO()
    if world.rank == 0:
        torch.save(as_checkpoint(read_weights(source, arch, needs_head=False)), sent)
    saved = files.decode_checkpoint(world.broadcast(sent.getvalue()), source)
    tensors, own = saved["model"], model.state_dict()
    if saved["classes"] != classes:
        for name in head_names(arch):
            tensors[name] = own[name].normal_(std=_HEAD_STD * (own[name].ndim > 1))
    load_weights(model, tensors, source, arch)
