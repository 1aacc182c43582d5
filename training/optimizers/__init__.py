"""Builds an optimiser by name.

To add one, add NAME.py here with a function `build(model, config, world)` that returns a list of
torch optimisers which together cover the model's parameters. `training.engine.optimizer` sets
their learning rate and momentum, skips overflowed steps, and saves their state. One that needs
more than gradients also implements `PassObserver`. One whose defaults say `capturable` is replayed
as a CUDA graph, and gets its learning rate and momentum as tensors.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from imagenet18.recipe.settings import TrainConfig
from training.distributed.world import World

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class Stage(NamedTuple):
    """A part of the weight update, which one CUDA graph can replay if it is `capturable`."""

    run: Callable[[], object]
    capturable: bool = True
    # The numbers that a graph would fix. In a step with others, the stage runs eagerly.
    constants: Callable[[], object] = tuple


@runtime_checkable
class Staged(Protocol):
    """An optimiser with a collective in its step. It changes nothing if its `found_inf` is 1."""

    def stages(self) -> list[Stage]: ...


@runtime_checkable
class PassObserver(Protocol):
    """An optimiser that reads the activations of training passes."""

    def observe(self, images: int, loss_factor: Tensor) -> list[RemovableHandle]:
        """Puts hooks on the model, which last for the next pass. With any, it runs eagerly.

        That pass differentiates the mean loss of so many images, times `loss_factor`.
        """

    def synchronize(self) -> None:
        """Waits for its own collectives, so that its state can be saved. It starts none."""

    def describe(self) -> str:
        """Returns a note for the log."""


def build_optimizers(model: nn.Module, config: TrainConfig, world: World) -> list[Optimizer]:
    module = importlib.import_module(f"{__name__}.{config.optimizer}")
    return list(module.build(model, config, world))


def is_graphed(config: TrainConfig, world: World) -> bool:
    return config.cuda_graphs and world.device.can_capture


def parameter_groups(model: nn.Module, config: TrainConfig) -> list[dict[str, Any]]:
    """Groups parameters by weight decay. `no_bn_wd` spares normalisation layers, not biases."""
    norms = [m for m in model.modules() if config.no_bn_wd and isinstance(m, _NORMS)]
    spared = {parameter for norm in norms for parameter in norm.parameters()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p in spared], "weight_decay": 0.0},
        {"params": [p for p in trained if p not in spared], "weight_decay": config.weight_decay},
    ]
    return [group for group in groups if group["params"]]


def assign_owners(costs: Sequence[int], ranks: int) -> list[int]:
    """Gives each task a rank: the costliest first, each to the rank with the least work."""
    loads, owners = [0] * ranks, [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners
