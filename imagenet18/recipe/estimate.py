"""Estimates how long a schedule takes, from five costs fitted to the 2018 records on V100s.

    an epoch = pixels / GPUs  +  steps x log2(machines)  +  1  +  a new shape  +  new rectangles

`python -m benchmarks.fit_estimate` makes the fit. A run with CUDA graphs takes its costs from
GRAPHED instead, except the network's. docs/estimates.md explains the rest.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Literal, NamedTuple

from imagenet18.formats.record import Speed
from imagenet18.recipe.architectures import listed
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, Epoch


@dataclass(frozen=True)
class Costs:
    """In seconds, in the order of `terms`."""

    image: float  # at 224 px, on one GPU, with its share of validation
    step: float  # for each doubling of the machines
    epoch: float
    shape: float
    rectangles: float


V100_COSTS = Costs(image=0.001540, step=0.0290, epoch=3.44, shape=10.04, rectangles=46.2)
_V100_GBIT = 25
_MOST_MACHINES_FITTED = 16


@dataclass(frozen=True)
class GraphedFigures:
    """ResNet-50 in fp16 on one kind of GPU, with CUDA graphs and fused kernels."""

    gpu: str
    images_per_second: dict[int, float]  # by image size, on one GPU, inside the graph
    outside_seconds: float  # of each step
    pause_seconds: float  # as each phase begins
    spread: float  # how far off these may be, either way
    source: str  # as in "from ... the H100"


# The speeds are those of benchmarks/arithmetic.py, and its 50 s are spread over four phases.
GRAPHED = GraphedFigures(
    gpu="H100",
    images_per_second={96: 28_600, 128: 16_100, 224: 5260, 288: 3180},
    outside_seconds=0.0035,
    pause_seconds=12,
    spread=0.25,
    source="counts of FLOPs and bytes for",
)

# Against a V100: the least, the likely and the most. The A100's and the H100's are from published
# ResNet-50 speeds. The others lie between their ratios of memory bandwidth and of fp16 arithmetic.
GPU_SPEEDS = {
    "V100": (1.0, 1.0, 1.0),
    "A100": (1.7, 2.0, 2.5),
    "H100": (3.7, 5.1, 6.6),
    "H200": (3.7, 5.8, 7.9),
    "B200": (5.0, 9.0, 18.0),
    "B300": (5.0, 9.0, 18.0),  # the B200's bandwidth and fp16 arithmetic
    "T4": (0.35, 0.43, 0.52),
    "A10G": (0.56, 0.61, 0.67),
    "L4": (0.33, 0.57, 0.97),
    "L40S": (0.96, 1.7, 2.9),
    "RTX PRO 4500": (0.89, 1.2, 1.6),  # 800 GB/s, 203 dense TFLOPS; a V100 has 900 and 125
    "RTX PRO Server 6000": (1.8, 2.7, 4.0),  # 1,597 GB/s, 500 dense TFLOPS
}
UNKNOWN_GPU = "GPU"
_UNKNOWN_GPU_SPEEDS = (0.33, 1.0, 5.0)
_FP32_SLOWDOWN = 3
_ARITHMETIC_SHARE = 0.2  # of ResNet-50's time on a GPU; the rest goes on memory traffic
_SPREAD = 0.1  # between runs of one recipe on one fleet
_SPREAD_BEYOND_THE_FIT = 0.3  # a guess
_FORWARD_SHARE = 1 / 3  # of a training pass


class Basis(NamedTuple):
    """What an estimate rests on."""

    kind: Literal["measured", "mixed", "guess", "extrapolated", "fitted"]
    text: str


@dataclass(frozen=True)
class Scenario:
    epochs: tuple[Epoch, ...]
    images: int
    machines: int
    gpu: str
    gbit: float
    arch: str = "resnet50"
    precision: str | None = "fp16"
    graphed: bool = False
    measured: tuple[Speed, ...] = ()
    on_gpu: bool = True
    shares_cores: bool = False
    val_images: int = 0
    validated: Collection[int] = ()  # epochs' numbers


@dataclass(frozen=True)
class Estimate:
    epochs: list[float]  # seconds for each
    fastest: float  # multiples of the total
    slowest: float
    basis: Basis


def terms(epoch: Epoch, images: int, machines: int) -> tuple[float, ...]:
    new = epoch.number == epoch.data.start
    share = images * (epoch.data.size / 224) ** 2 / epoch.world
    share *= _FORWARD_SHARE if epoch.frozen else 1
    return share, epoch.steps(images) * math.log2(machines), 1, new, new and epoch.data.rect_val


def epoch_seconds(epoch: Epoch, images: int, machines: int, costs: Costs) -> float:
    pairs = zip(terms(epoch, images, machines), astuple(costs), strict=True)
    return float(sum(amount * cost for amount, cost in pairs))


def estimate(work: Scenario) -> Estimate:
    def seconds(gpu_speed: float, network_speed: float) -> list[float]:
        compute, weights = _against_resnet50(work.arch)
        compute *= _FP32_SLOWDOWN if work.precision == "fp32" else 1
        found = []
        for epoch in work.epochs:
            costs = _usual_costs(epoch, work, compute / gpu_speed)
            costs = replace(costs, step=costs.step * weights / network_speed)
            costs = _calibrated(costs, epoch, work)
            found.append(epoch_seconds(epoch, work.images, work.machines, costs))
        return found

    least, likely, most = GPU_SPEEDS.get(work.gpu, _UNKNOWN_GPU_SPEEDS)
    if work.graphed and work.gpu == GRAPHED.gpu:  # nothing is carried over from another card
        least = most = likely
    network = min(work.gbit, 100) / _V100_GBIT  # one interface carries no more
    expected = seconds(likely, math.sqrt(network))
    slowest = sum(seconds(least, min(network, 1)))
    fastest = sum(seconds(most, max(network, 1)))
    known = [bool(_alike(work.measured, epoch)) for epoch in work.epochs]
    spread = _SPREAD
    gpu = "a GPU of unknown type" if work.gpu == UNKNOWN_GPU else f"the {work.gpu}"
    if all(known):
        basis = Basis("measured", "from your own runs on this hardware")
    elif any(known):
        basis = Basis("mixed", "partly from your own runs on this hardware")
    elif work.arch not in listed():
        basis = Basis("guess", f"a guess, which takes {work.arch} to be as fast as resnet50")
        spread = _SPREAD_BEYOND_THE_FIT
    elif work.graphed:
        scaled = "" if work.gpu == GRAPHED.gpu else f", scaled to {gpu}"
        basis = Basis("extrapolated", f"from {GRAPHED.source} the {GRAPHED.gpu}{scaled}")
        spread = GRAPHED.spread
    elif work.gpu != "V100":
        basis = Basis("extrapolated", f"extrapolated from V100s to {gpu}")
    elif _is_like_the_records(work):
        basis = Basis("fitted", "fitted to the 2018 records on V100s")
    else:
        basis = Basis("extrapolated", "extrapolated from 2018 to another fleet, model or dataset")
        spread = _SPREAD_BEYOND_THE_FIT
    total = sum(expected)
    return Estimate(
        epochs=expected,
        fastest=fastest / total * (1 - spread),
        slowest=slowest / total * (1 + spread),
        basis=basis,
    )


def epoch_of_the_target(epochs: Sequence[Epoch]) -> int | None:
    """Returns the first epoch at the last size, in which each published record hit its target."""
    first = epochs[0]
    last_size = max(e.data.start for e in epochs if e is first or not e.data.keep_dl)
    return max(last_size, first.number) if last_size else None


def seconds_left(
    epochs: Sequence[Epoch],
    done: float,
    pace: float,
    images: int,
    machines: int,
    on_gpu: bool,
    graphed: bool = False,
) -> float:
    """Estimates the rest. The share `done` of the first epoch is over; it takes `pace` seconds."""

    def usual(epoch: Epoch) -> Costs:
        if not on_gpu:
            return Costs(image=1, step=0, epoch=0, shape=0, rectangles=0)
        return _graphed_costs(epoch, slowdown=1, val_images=0) if graphed else V100_COSTS

    speed = epoch_seconds(epochs[0], images, machines, _steps_only(usual(epochs[0]))) / pace
    left = pace * (1 - done)
    for epoch in epochs[1:]:
        costs = usual(epoch)
        costs = replace(costs, image=costs.image / speed, step=costs.step / speed)
        left += epoch_seconds(epoch, images, machines, costs)
    return left


def _usual_costs(epoch: Epoch, work: Scenario, slowdown: float) -> Costs:
    """`slowdown` is the time of the GPU's work, as a multiple of ResNet-50's on a V100."""
    if not work.graphed:
        return replace(V100_COSTS, image=V100_COSTS.image * slowdown)
    _, speed, _ = GPU_SPEEDS[GRAPHED.gpu]
    val_images = work.val_images if epoch.number in work.validated else 0
    return _graphed_costs(epoch, slowdown * speed, val_images)


def _graphed_costs(epoch: Epoch, slowdown: float, val_images: int) -> Costs:
    """`slowdown` is the time of the GPU's work, as a multiple of that in GRAPHED."""

    def image_seconds(size: int) -> float:
        nearest = min(GRAPHED.images_per_second, key=lambda known: abs(known - size))
        return slowdown * (size / nearest) ** 2 / GRAPHED.images_per_second[nearest]

    size = epoch.data.size
    training = image_seconds(size) + GRAPHED.outside_seconds / epoch.batch
    validation = image_seconds(epoch.data.val_size or size) * _FORWARD_SHARE
    return Costs(
        image=training / (size / 224) ** 2,
        step=V100_COSTS.step,
        epoch=validation * val_images / epoch.world,
        shape=GRAPHED.pause_seconds,
        rectangles=0,  # the trainer does not search for their kernels
    )


def _against_resnet50(arch: str) -> tuple[float, float]:
    """Returns a model's time on a GPU and its weights, as multiples of ResNet-50's."""
    resnet50 = listed()["resnet50"]
    model = listed().get(arch, resnet50)
    arithmetic = model.gmacs / resnet50.gmacs
    traffic = model.megabytes / resnet50.megabytes
    compute = _ARITHMETIC_SHARE * arithmetic + (1 - _ARITHMETIC_SHARE) * traffic
    return compute, model.million_parameters / resnet50.million_parameters


def _steps_only(costs: Costs) -> Costs:
    return replace(costs, epoch=0, shape=0, rectangles=0)


def _is_like_the_records(work: Scenario) -> bool:
    return (
        (work.arch, work.precision, work.gbit) == ("resnet50", "fp16", _V100_GBIT)
        and work.machines <= _MOST_MACHINES_FITTED
        and work.images > IMAGENET_TRAIN_IMAGES / 2
    )


def _alike(measured: Sequence[Speed], epoch: Epoch) -> list[Speed]:
    """Picks the speeds at a similar image size, since tiny images are bound by overheads."""
    return [speed for speed in measured if 1 / 1.5 <= speed.size / epoch.data.size <= 1.5]


def _calibrated(costs: Costs, epoch: Epoch, work: Scenario) -> Costs:
    """Adjusts the costs so that the model agrees with the closest measurement."""
    if not (measured := _alike(work.measured, epoch)):
        return costs

    def distance(speed: Speed) -> tuple[int, ...]:
        ours = epoch.data.size, epoch.world, epoch.batch
        return tuple(
            abs(a - b) for a, b in zip((speed.size, speed.world, speed.batch), ours, strict=True)
        )

    like = min(measured, key=distance)
    if not work.on_gpu:  # the rest is mostly cuDNN's search for kernels, and ImageNet's validation
        timed = min((s for s in measured if s.val_images_per_second), key=distance, default=like)
        costs = replace(_steps_only(costs), epoch=_validation_seconds(timed, epoch, work))
    step_seconds = like.batch * like.world / like.images_per_second
    network = min(costs.step * math.log2(like.machines), step_seconds / 2)
    crowding = epoch.world / like.world if work.shares_cores else 1
    return replace(
        costs,
        image=(step_seconds - network) / like.batch / (like.size / 224) ** 2 * crowding,
        step=network / math.log2(like.machines) if like.machines > 1 else costs.step,
    )


def _validation_seconds(like: Speed, epoch: Epoch, work: Scenario) -> float:
    if epoch.number not in work.validated:
        return 0
    speed = like.val_images_per_second or like.images_per_second / _FORWARD_SHARE
    speed *= 1 if work.shares_cores else epoch.world / like.world
    return work.val_images / speed * (epoch.data.size / like.size) ** 2
