"""Plans the built-in trainer's workload: its settings, its epochs, and what to warn about."""

import json
import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from imagenet18.errors import UsageError
from imagenet18.formats.job import (
    CODE_FOLDER,
    COMPILE_CACHE_VARIABLE,
    INITIAL_WEIGHTS,
    REPLICA_FOLDER,
    inherited_names,
)
from imagenet18.plan.fleet import Fleet, UnsuitableHardwareError
from imagenet18.plan.options import Options
from imagenet18.plan.workload import (
    Code,
    Data,
    InitialWeights,
    Workload,
)
from imagenet18.recipe.architectures import TIMM_PREFIX, is_users
from imagenet18.recipe.catalog import QUICK, QUICK_IMAGES, is_for_imagenet
from imagenet18.recipe.epochs import SMALL_BATCH, apply_config, few_steps_warning
from imagenet18.recipe.flags import to_flags
from imagenet18.recipe.schedule import IMAGENET_TRAIN_IMAGES, Epoch, Schedule, phase_starts
from imagenet18.recipe.settings import (
    SMALLEST_CPU_BF16_SIZE,
    TrainConfig,
    check_frozen,
    combine,
    override_notes,
)
from imagenet18.text import plural

_SCHEDULE_FILE = "schedule.json"
_LONGEST_INLINE_SCHEDULE = 60_000  # Linux limits one argument to 128 KiB
_PIXELS_IN_16_GB = 224 * 224**2  # the 2018 recipe's largest pass of ResNet-50
_CPU_MAX_FACTOR = 1200  # rows; that of a 3 x 3 convolution of 128 channels has 1,152
_PACKAGES = "yaml=pyyaml numpy=numpy PIL=pillow simplejpeg=simplejpeg cv2=opencv-python-headless"
_RESULTS = (*inherited_names(0)[1:], "final.pt", "phase-*px.pt", REPLICA_FOLDER)

_FINE_TUNE = "`-- --pretrained timm/resnet18.a1_in1k`"


@dataclass(frozen=True)
class Training:
    schedule: Schedule
    epochs: tuple[Epoch, ...]
    settings: TrainConfig
    notes: tuple[str, ...]
    # The epochs of each extension that a miss of the target could still add.
    extensions: tuple[tuple[Epoch, ...], ...] = ()


def choose_settings(
    run: str,
    options: Options,
    fleet: Fleet,
    schedule: Schedule,
    flags: dict[str, Any],
    resuming: bool,
) -> TrainConfig:
    """`flags` are the trainer's, already parsed. They win over everything else."""
    text = _schedule_text(schedule)
    inline = len(text.encode()) <= _LONGEST_INLINE_SCHEDULE
    chosen = {
        "name": run,
        "phases": text if inline else None,
        "schedule": None if inline else _SCHEDULE_FILE,
        "epochs": options.epochs,
        "lr": options.lr,
        "batch_size": options.batch_size,
        "target_top1": options.target_top1,
        "target_top5": options.target_top5,
        "no_early_stop": not options.early_stop,
        # Always named, so that a GPU that torch cannot use is an error and not a slow run.
        "device": "cuda" if fleet.on_gpu else "cpu",
        "striped": options.rings == "striped",
        "spare": fleet.needs_replica,
        "auto_resume": resuming,
    } | {key: value for key, value in flags.items() if key not in ("schedule", "phases")}
    settings = combine(schedule.trainer, chosen, on_gpu=fleet.on_gpu)
    check_frozen(settings)
    return settings


def plan_training(
    fleet: Fleet, schedule: Schedule, settings: TrainConfig, flags: dict[str, Any], extended: int
) -> Training:
    """`extended` counts the extensions that the run has begun already."""
    written_lr = schedule.peak_lr
    extensions = _extensions(schedule, settings, fleet, extended)
    schedule, epochs = apply_config(schedule, settings, fleet.world, fleet.train_images, extended)
    notes = [
        *schedule.warnings,
        *_scaling_notes(schedule, settings, epochs[0], written_lr, fleet.train_images),
        *_batch_notes(schedule, settings, epochs),
        *override_notes(schedule.trainer, flags),
        *_reduction_notes(schedule, settings, fleet),
        *_kfac_notes(settings, fleet),
        *_check_settings(settings, fleet),
        *_check_device(fleet, settings, epochs),
    ]
    return Training(schedule, epochs, settings, tuple(notes), extensions)


def trainer_workload(
    training: Training,
    data: Data,
    fleet: Fleet,
    code: Code | None,
    weights: InitialWeights | None,
) -> Workload:
    settings = training.settings
    if is_users(settings.arch) and not code:
        raise UsageError(f"--arch {settings.arch} names code of your own", "add --code DIR")
    env = {"PYTHONPATH": CODE_FOLDER} if code else {}
    if settings.compile or (settings.cuda_graphs and fleet.on_gpu):
        env[COMPILE_CACHE_VARIABLE] = fleet.compile_cache
    packages, files = _PACKAGES.split(), {}
    needs_timm = settings.arch.startswith(TIMM_PREFIX)
    if needs_timm:
        packages.append("timm=timm")
    # timm imports safetensors, and a file to resume from is sent as it is.
    if needs_timm or (weights and settings.resume and weights.path.suffix == ".safetensors"):
        packages.append("safetensors=safetensors")
    if settings.schedule:
        files[_SCHEDULE_FILE] = _schedule_text(training.schedule).encode()
    continuing = settings.auto_resume or (settings.resume or "").startswith(f"{settings.logdir}/")
    return Workload(
        argv=["-m", "training", data.path, *to_flags(settings)],
        env=env,
        data=data,
        logdir=settings.logdir,
        code=code,
        weights=weights,
        packages=tuple(packages),
        files=files,
        protected=() if continuing else _RESULTS,
    )


def _extensions(
    written: Schedule, settings: TrainConfig, fleet: Fleet, begun: int
) -> tuple[tuple[Epoch, ...], ...]:
    """Returns the epochs that each further miss would add, from the final decay that it repeats."""
    extended = partial(apply_config, written, settings, fleet.world, fleet.train_images)
    added = []
    for count in range(begun, settings.most_extensions):
        missed, _ = extended(count)
        if not missed.can_extend:
            break
        longer, longer_epochs = extended(count + 1)
        added.append(longer_epochs[missed.decay_start : longer.epochs])  # less any extra epochs
    return tuple(added)


def _schedule_text(schedule: Schedule) -> str:
    return json.dumps(schedule.written, separators=(",", ":"), ensure_ascii=False)


def _scaling_notes(
    schedule: Schedule, settings: TrainConfig, first: Epoch, written_lr: float, images: int | None
) -> list[str]:
    """Says what has changed the schedule's batch and learning rate."""
    notes = []
    if settings.min_steps and not (settings.batch_size or images):
        notes.append("If the data is small, the nodes will lower the batch and learning rate.")
    written = schedule.first_batch(first.world)
    is_rescaled = settings.batch_size or (settings.min_steps and images)
    if is_rescaled and not settings.lr and schedule.peak_lr != written_lr:
        why = "" if settings.batch_size else f", to suit {images:,} images"
        notes.append(
            f"The batch is {first.global_batch:,}, not {written:,}{why}; so the peak learning rate "
            f"is {schedule.peak_lr:.3g}, not {written_lr:.3g}."
        )
    if (share := settings.backbone_lr_share(images)) != 1:
        notes.append(f"The backbone's learning rate is {share:.2g} times the head's.")
    return notes


def _batch_notes(schedule: Schedule, settings: TrainConfig, epochs: tuple[Epoch, ...]) -> list[str]:
    notes, world = [], epochs[0].world
    as_tuned = not (settings.batch_size or settings.min_steps)
    tuned = schedule.tuned_world
    if as_tuned and tuned and tuned != world:
        ranks = plural(tuned, "rank")
        notes.append(f"The schedule was tuned for {ranks}; its global batch is kept on {world}.")
    notes += [
        f"From epoch {epoch.number} the global batch is rounded to {epoch.global_batch:,}, "
        f"and the learning rate is multiplied by {epoch.lr_scale:.4g} to match."
        for epoch in phase_starts(epochs)
        if epoch.lr_scale != 1
    ]
    if (smallest := min(epoch.batch // epoch.passes for epoch in epochs)) < SMALL_BATCH:
        notes.append(f"Batch norm will see only {smallest} images at once, which costs accuracy.")
    return notes


def _reduction_notes(schedule: Schedule, settings: TrainConfig, fleet: Fleet) -> list[str]:
    notes = []
    if settings.overlap_step and fleet.world == 1:
        notes.append("One process has no reduction, so --overlap-step changes nothing.")
    if settings.reduce != "adasum":
        return notes
    if fleet.machines == 1:
        notes.append("On one machine, Adasum is the plain mean.")
    elif settings.bench == "network":
        notes.append("The network benchmark times the mean, and not Adasum.")
    elif (
        not (settings.lr or settings.evaluate)
        and schedule.trainer.get("reduce") != "adasum"
        and settings.optimizer == "sgd"
    ):
        notes.append(
            "The schedule's learning rate was tuned for the mean. Adasum's result is "
            f"{fleet.machines} times as large if the machines' gradients are orthogonal, so the "
            f"run may diverge. Start from --lr {schedule.peak_lr / fleet.machines:.3g}, the "
            "schedule's divided by the number of machines."
        )
    return notes


def _kfac_notes(settings: TrainConfig, fleet: Fleet) -> list[str]:
    if settings.optimizer != "kfac" or fleet.on_gpu or settings.kfac_max_factor <= _CPU_MAX_FACTOR:
        return []
    return [
        "On a CPU, K-FAC's eigendecompositions for a ResNet take about a minute, in each of steps "
        f"0, 1, 2, 4 and so on. `-- --kfac-max-factor {_CPU_MAX_FACTOR}` leaves out the slow ones."
    ]


def _check_settings(settings: TrainConfig, fleet: Fleet) -> list[str]:
    """Raises for a setting that cannot work on this fleet, and returns notes on doubtful ones."""
    notes, problems = [], []
    if not re.fullmatch(r"env://.*|tcp://.+:\d+.*|file://.+", settings.dist_url):
        problems.append(
            f"--dist-url {settings.dist_url!r} is not env://, tcp://HOST:PORT or file://"
        )
    if settings.dist_backend == "nccl" and not fleet.on_gpu:
        problems.append("--dist-backend nccl needs GPUs, and this run is on CPUs")
    if problems and fleet.world > 1:
        raise UsageError(problems[0], "leave the flag out")
    notes += [f"{problem}; one rank does not use it." for problem in problems]
    if settings.bench == "network" and fleet.world == 1:
        raise UsageError("one process has no network to measure", "give --machines 2 or more")
    path = None if settings.auto_resume or settings.resume == INITIAL_WEIGHTS else settings.resume
    if fleet.ephemeral and path:
        if not path.startswith(("/", f"{CODE_FOLDER}/")):
            fix = "give a file that is here, a path that is in the image, or code/FILE from --code"
            raise UsageError(f"--resume {path} is not on this computer, and node 0 is new", fix)
        notes.append(f"--resume {path} is not on this computer, so it is read on node 0.")
    if (target := settings.target_top1 or settings.target_top5) and target <= 1:
        notes.append(
            f"--target-{settings.metric} is in percent: "
            f"{target:g} means {target:g}%, not {target:.0%}."
        )
    return notes


def _check_device(fleet: Fleet, settings: TrainConfig, epochs: tuple[Epoch, ...]) -> list[str]:
    """Checks bf16 and memory. The V100 and the T4 have no bf16, and mostly 16 GB."""
    size = min(epoch.data.size for epoch in epochs)
    if settings.precision == "bf16" and not fleet.on_gpu and size < SMALLEST_CPU_BF16_SIZE:
        problem = f"on a CPU, torch's bf16 gradients are wrong for images of {size} px"
        raise UsageError(problem, "use more than 16 px, or another --precision")
    hardware = fleet.hardware
    if not (fleet.on_gpu and hardware and hardware.gpu in ("V100", "T4")):
        return []
    if settings.precision == "bf16":
        raise UnsuitableHardwareError(
            f"the {hardware.gpu} of {hardware.name} has no bf16", "use --fp16"
        )
    largest = max(epochs, key=lambda epoch: epoch.batch / epoch.passes * epoch.data.size**2)
    fits = _PIXELS_IN_16_GB // largest.data.size**2
    if largest.batch / largest.passes > fits and settings.arch in ("resnet50", "resnet101"):
        return [f"At {largest.data.size} px, a 16 GB GPU may need `-- --micro-batch {fits}`."]
    return []


def schedule_warnings(training: Training, images: int | None) -> list[str]:
    """Warns of a schedule that does not suit the size of the dataset."""
    settings, name = training.settings, training.schedule.name
    if not images or settings.bench or settings.evaluate:
        return []
    fewest, most = QUICK_IMAGES
    if is_for_imagenet(name) and images <= most:
        batch = max(epoch.global_batch for epoch in training.epochs)
        instead = (
            "Leave out --schedule, which then is `finetune`."
            if settings.pretrained
            else f"Train from scratch with `--schedule {QUICK}`, or fine-tune with {_FINE_TUNE}."
        )
        return [
            f"Schedule {name} does not suit {images:,} images: it is a recipe for ImageNet's "
            f"{IMAGENET_TRAIN_IMAGES:,}, in batches of up to {batch:,}. {instead}"
        ]
    warnings = []
    if name == QUICK and not (fewest <= images <= most or settings.pretrained):
        instead = f"Fine-tuning will do better: {_FINE_TUNE}." if images < fewest else ""
        warnings.append(
            f"Schedule {QUICK} was made for {fewest:,} to {most:,} images, and this data has "
            f"{images:,}. {instead}".rstrip()
        )
    return [*warnings, *filter(None, [few_steps_warning(images, training.epochs)])]
