"""The trainer's settings. One table serves its flags and a schedule's `trainer:` section.

It needs no torch, so the launcher finds a typo before a machine is rented.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from imagenet18 import bundle
from imagenet18.declarations import OnResume, declarations, flag, option
from imagenet18.documents import (
    Reader,
    boolean,
    integer,
    number,
    one_of,
    per_channel,
    read_value,
    text,
)
from imagenet18.errors import UsageError
from imagenet18.recipe.architectures import MODEL_SETTINGS, honours, read_arch
from imagenet18.recipe.schedule import IMAGENET_TARGET_TOP5

OPTIMIZERS = bundle.module_names("optimizers")
COMPRESSIONS = ("none", "fp16", "bf16", "fp16-residual")
MAX_EPOCHS = 10_000
MAX_BATCH = 65_536
MAX_GLOBAL_BATCH = 1 << 20
SHORT_EPOCH_BATCHES = 11
SMALLEST_CPU_BF16_SIZE = 17  # on smaller images, torch leaves gradients uninitialised

KFAC_UPDATES_PER_REFRESH = 10  # of the factors, between two eigendecompositions


def _setting(default: Any, read: Reader[Any], help: str, *aliases: str, **traits: Any) -> Any:
    """Declares a setting. In the help, a `topic` heads this one and those after it."""
    traits = {"tuned": True, "on_resume": OnResume.MAY_CHANGE, **traits}
    return option(default, help, check=read, aliases=aliases, **traits)


_run_setting = partial(_setting, tuned=False)
_fixed_setting = partial(_setting, on_resume=OnResume.FIXED)
_fixed_run_setting = partial(_fixed_setting, tuned=False)


@dataclass(frozen=True)
class TrainConfig:
    arch: str = _fixed_setting(
        "resnet50", read_arch, "a model's name, timm:NAME or MODULE:FUNCTION", topic="Model"
    )
    size: int | None = _fixed_run_setting(
        None, integer(8, 2048), "use this image size in every phase"
    )
    init_bn0: bool = _setting(
        False, boolean, "zero each block's last batch-norm scale; draw the head with std 0.01"
    )
    blurpool: bool = _fixed_setting(False, boolean, "blur before each strided convolution")
    precision: str | None = _setting(
        None,
        one_of("fp16", "bf16", "fp32", "auto"),
        "fp16, bf16, fp32, or auto for the fastest; left out, fp32 on a CPU",
    )
    loss_scale: float | None = _setting(
        None, number(0, 2**24, above=True), "a fixed fp16 loss scale, in place of the dynamic one"
    )

    schedule: str | None = _fixed_run_setting(
        None, text, "a built-in schedule's name, or a file", topic="Schedule"
    )
    phases: str | None = _fixed_run_setting(None, text, "a schedule, written out in the flag")
    epochs: int | None = _fixed_run_setting(
        None, integer(1, MAX_EPOCHS), "stretch the schedule to this many epochs"
    )
    extra_epochs: int = _run_setting(
        0, integer(0, MAX_EPOCHS), "repeat the last epoch this often, or until the target"
    )
    extensions: int = _setting(
        0,
        integer(0, 100),
        "times to add a quarter more epochs after a missed target",
    )
    lr: float | None = _fixed_run_setting(
        None, number(0, 100, above=True), "scale the schedule's learning rates to this peak"
    )
    batch_size: int | None = _fixed_run_setting(
        None, integer(2, MAX_GLOBAL_BATCH), "scale the schedule's batches: the first, on all GPUs"
    )
    target_top1: float | None = _run_setting(
        None, number(0, 100, above=True), "end at this top-1 accuracy"
    )
    target_top5: float | None = _run_setting(
        None, number(0, 100, above=True), "end at this top-5 accuracy, on any data"
    )
    no_early_stop: bool = _run_setting(False, boolean, "run every epoch, target or not")
    start_epoch: int = _fixed_run_setting(
        0, integer(0, MAX_EPOCHS), "skip the epochs before this one"
    )

    optimizer: str = _fixed_setting(
        "sgd", one_of(*OPTIMIZERS), ", ".join(OPTIMIZERS), topic="Optimiser"
    )
    momentum: float = _setting(0.9, number(0, 0.9999), "the optimiser's momentum; AdamW's beta1")
    nesterov: bool = _setting(False, boolean, "use Nesterov momentum")
    weight_decay: float = _setting(
        1e-4, number(0, 1), "L2 penalty; decoupled in AdamW and Muon", "--wd"
    )
    no_bn_wd: bool = _setting(False, boolean, "no weight decay in normalisation layers")
    clip_grad: float = _setting(0.0, number(0, 10**9), "the largest gradient norm; 0 for no limit")
    ema: float = _fixed_setting(
        0.0, number(0, 0.999999), "decay of a moving average of the weights; 0 for none"
    )
    kfac_every: int = _setting(100, integer(1, 10**9), "steps between K-FAC's eigendecompositions")
    kfac_damping: float = _setting(
        0.001, number(1e-8, 10**6), "what K-FAC adds to the Fisher matrix's eigenvalues"
    )
    kfac_kl_clip: float = _setting(
        0.001, number(0, 10**6), "the limit on a K-FAC step's squared Fisher norm; 0 for none"
    )
    kfac_max_factor: int = _fixed_setting(
        4608, integer(1, 16_384), "a layer whose K-FAC factor has more rows gets SGD"
    )

    pretrained: str | None = _fixed_run_setting(
        None,
        text,
        "fine-tune these weights: a Hugging Face or timm name, a file or a run",
        topic="Fine-tuning",
    )
    freeze_epochs: int = _fixed_setting(
        0, integer(0, MAX_EPOCHS), "train only the head in this many first epochs"
    )
    backbone_lr_factor: float = _setting(
        1.0,
        number(0, 1000, above=True),
        "the learning rate below the head, as a share of the head's",
    )
    backbone_lr_images: int = _setting(
        0, integer(0, 10**9), "with fewer images, that share shrinks in proportion, to a tenth"
    )
    warmup_steps: int = _setting(
        0, integer(0, 10**9), "steps of learning-rate warm-up after the frozen epochs"
    )
    min_steps: int = _fixed_setting(
        0, integer(0, 10**9), "halve the batch until an epoch has this many steps"
    )
    mean: tuple[float, ...] | None = _fixed_setting(
        None, per_channel(number(0, 1)), "the input's mean, as R,G,B; left out, the weights'"
    )
    std: tuple[float, ...] | None = _fixed_setting(
        None,
        per_channel(number(0, 1, above=True)),
        "the input's standard deviation, as R,G,B; left out, the weights'",
    )

    no_crop: bool = _setting(
        False, boolean, "train and validate on the whole central square", topic="Augmentation"
    )
    no_flip: bool = _setting(False, boolean, "do not mirror training images")
    mixup: float = _setting(0.0, number(0, 100), "mixup's alpha; 0 for none")
    cutmix: float = _setting(0.0, number(0, 100), "CutMix's alpha; 0 for none")
    label_smoothing: float = _setting(0.0, number(0, 0.9), "label smoothing in the training loss")
    seed: int = _fixed_setting(0, integer(0, 2**32 - 1), "decides weights, order and augmentation")

    val_every: int = _setting(
        1,
        integer(0, MAX_EPOCHS),
        "epochs between validations; 0 for the last only",
        topic="Validation",
    )
    val_flip: bool = _setting(False, boolean, "validate on each image and its mirror image")
    best_by: str = _setting(
        "top5", one_of("top1", "top5"), "the score that chooses best.pt: top1 or top5"
    )
    evaluate: bool = _fixed_run_setting(False, boolean, "only validate what --resume loads", "-e")
    sharpness: bool = _run_setting(
        False, boolean, "with --evaluate, also find the Hessian's largest eigenvalue"
    )
    sharpness_images: int = _run_setting(
        256, integer(1, 10_000), "validation images in the sample for --sharpness"
    )
    sharpness_tolerance: float = _run_setting(
        0.001, number(1e-5, 0.5), "the relative residual at which --sharpness stops"
    )
    sharpness_iterations: int = _run_setting(
        100, integer(2, 10_000), "the most iterations for --sharpness"
    )

    compile: bool = _setting(
        False, boolean, "use torch.compile, once for each training shape", topic="Speed and memory"
    )
    cuda_graphs: bool = _setting(False, boolean, "replay each phase's step as a CUDA graph")
    fill_last_batch: bool = _setting(
        False, boolean, "fill an epoch's short last batch with its first images"
    )
    micro_batch: int | None = _setting(
        None, integer(2, MAX_BATCH), "the most images in one forward pass; the rest accumulate"
    )
    batches_per_pushpull: int | None = _setting(
        None, integer(1, MAX_BATCH), "forward passes in each optimiser step"
    )
    workers: int | None = _setting(None, integer(0, 256), "loader processes for each rank", "-j")
    cache: str = _setting(
        "auto", one_of("auto", "on", "off"), "keep a pack's images decoded: auto, on or off"
    )
    device: str | None = _run_setting(
        None, one_of("cuda", "cpu"), "cuda or cpu; left out, as found"
    )

    compress: str | None = _setting(
        None,
        one_of(*COMPRESSIONS),
        "gradient compression: none, fp16, bf16 or fp16-residual; left out, by the precision",
        topic="Communication",
    )
    reduce: str = _setting(
        "mean", one_of("mean", "adasum"), "mean, or adasum for the adaptive sum between machines"
    )
    overlap_step: bool = _setting(
        False, boolean, "update each bucket's parameters as soon as its reduction ends"
    )
    striped: bool = _run_setting(False, boolean, "cut each gradient bucket across the rings")
    dist_backend: str | None = _run_setting(None, one_of("nccl", "gloo"), "nccl or gloo")
    dist_url: str = _run_setting("env://", text, "the URL of the rendezvous")

    resume: str | None = _fixed_run_setting(
        None, text, "continue from this checkpoint", topic="Checkpoints and logs"
    )
    auto_resume: bool = _run_setting(False, boolean, "continue from --logdir's newest checkpoint")
    checkpoint_every: float = _setting(
        120.0, number(0, 10**6), "seconds between checkpoints; 0 for epoch ends only"
    )
    spare: bool = _run_setting(False, boolean, "node 1 writes checkpoints too, in case 0 is lost")
    logdir: str = _fixed_run_setting("results", text, "where events and checkpoints go")
    name: str | None = _run_setting(None, text, "the run's name, for its events")
    print_freq: int = _setting(5, integer(1, 10**9), "steps between log lines", "-p")

    short_epoch: bool = _fixed_run_setting(
        False, boolean, "11 batches an epoch, for a quick trial", topic="Trials"
    )
    synthetic_data: bool = _fixed_run_setting(False, boolean, "the same as `synthetic` for DATA")
    bench: str | None = _fixed_run_setting(
        None, one_of("step", "network"), "measure the step or the network, and do not train"
    )

    @property
    def metric(self) -> str:
        """The score that a target is for, and that chooses best.pt."""
        if self.target_top1:
            return "top1"
        return "top5" if self.target_top5 else self.best_by

    @property
    def most_extensions(self) -> int:
        """Zero if the target does not decide how long to train."""
        return 0 if self.no_early_stop else self.extensions

    def target(self, schedule_target: float | None, on_imagenet: bool) -> float | None:
        """Returns the target. A schedule's is only for ImageNet, as other data may be easier."""
        if self.evaluate:
            return None
        applies = on_imagenet and not self.short_epoch and self.metric == "top5"
        return self.target_top1 or self.target_top5 or (schedule_target if applies else None)

    def backbone_lr_share(self, images: int | None) -> float:
        """Returns the backbone's learning rate over the head's. A few images move it less."""
        few = images / self.backbone_lr_images if images and self.backbone_lr_images else 1
        return self.backbone_lr_factor * min(1, max(0.1, few))

    def compression(self, machines: int) -> str:
        """Returns the compression. By default, gradients cross machines in their own precision."""
        halved = machines > 1 and self.precision in ("fp16", "bf16")
        return self.compress or (str(self.precision) if halved else "none")

    def scales_loss(self, machines: int) -> bool:
        """True if gradients are computed or sent in fp16, where they can overflow."""
        return "fp16" in (self.precision, self.compression(machines)[:4])


SETTINGS = declarations(TrainConfig)
SCHEDULE_READERS = {
    name: each.check for name, each in SETTINGS.items() if each.tuned and each.check
}


def read_setting(name: str, value: object, place: str = "") -> Any:
    """Checks a trainer flag's text, and gives it its type. `place` begins the error."""
    return read_value(str(value), SETTINGS[name].check or text, place + flag(name))


def target_of(values: Mapping[str, Any]) -> tuple[str, float | None]:
    """Returns the metric and the target that flags, an event or a status hold."""
    metric = "top1" if values.get("target_top1") else "top5"
    return metric, values.get(f"target_{metric}")


def override(tuned: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Applies flags over a schedule's settings, and adjusts those that the flags would defeat."""
    adjusted = dict(tuned)
    if flags.get("epochs") and "freeze_epochs" in tuned:
        adjusted["freeze_epochs"] = min(tuned["freeze_epochs"], flags["epochs"] - 1)
    if flags.get("lr"):  # a learning rate that is asked for is meant as it stands
        adjusted.pop("backbone_lr_images", None)
    # Only a validation can end the run, and a target of the user's may be reached in any epoch.
    if flags.get("target_top1") or (flags.get("target_top5") or 100) < IMAGENET_TARGET_TOP5:
        adjusted.pop("val_every", None)
    return adjusted | flags


def combine(tuned: dict[str, Any], flags: dict[str, Any], *, on_gpu: bool) -> TrainConfig:
    """Applies flags over a schedule. On a CPU, half precision and CUDA graphs need a flag."""
    precision = tuned.get("precision", "fp16")
    precision = precision if on_gpu or precision == "auto" else "fp32"
    graphs = on_gpu and tuned.get("cuda_graphs", False)
    chosen: dict[str, Any] = override(
        tuned | {"precision": precision, "cuda_graphs": graphs}, flags
    )
    if on_gpu and chosen["precision"] == "auto":
        chosen["precision"] = "fp16"
    for name, why in _unusable(tuned | flags).items():
        if name in flags:
            raise UsageError(f"{flag(name)} cannot be used: {why}", "leave it out")
        if not flags.keys() & {"arch", "optimizer"}:
            raise UsageError(f"the schedule's {name} cannot be used: {why}", "remove it")
        del chosen[name]
    if chosen["precision"] != "fp16" and "loss_scale" not in flags:
        chosen.pop("loss_scale", None)
    settings = TrainConfig(**chosen)
    _check_conflicts(settings)
    check_sharpness_flags(flags)
    return settings


def override_notes(tuned: dict[str, Any], flags: dict[str, Any]) -> list[str]:
    """Says what choosing another model or optimiser than the schedule's has changed."""
    notes = [
        f"The schedule's {name} is left out: {why}."
        for name, why in _unusable(tuned | flags).items()
    ]
    theirs = tuned.get("optimizer", TrainConfig.optimizer)
    if tuned and flags.get("optimizer", theirs) != theirs:
        notes.append(
            f"The schedule's learning rate and weight decay were tuned for {theirs}, "
            f"and with {flags['optimizer']} the run may diverge. Give a schedule written for it."
        )
    return notes


def _unusable(chosen: dict[str, Any]) -> dict[str, str]:
    arch = chosen.get("arch", TrainConfig.arch)
    return _unusable_with(chosen, arch, chosen.get("optimizer", TrainConfig.optimizer))


def _unusable_with(chosen: dict[str, Any], arch: str, optimizer: str) -> dict[str, str]:
    """Returns the settings that the model or the optimiser cannot honour, with the reasons."""
    unusable = {
        name: f"it is for {needs}, not for {arch}"
        for name, needs in MODEL_SETTINGS.items()
        if chosen.get(name) and not honours(arch, name)
    }
    if chosen.get("nesterov") and optimizer in ("adamw", "rmsprop"):
        unusable["nesterov"] = f"{optimizer} has no Nesterov momentum"
    if chosen.get("overlap_step") and optimizer not in ("sgd", "adamw", "rmsprop"):
        unusable["overlap_step"] = (
            f"only sgd, adamw and rmsprop can update one bucket at a time, and {optimizer} cannot"
        )
    least = 2 * KFAC_UPDATES_PER_REFRESH
    if optimizer != "kfac":
        own = [name for name in chosen if name.startswith("kfac_")]
        unusable |= dict.fromkeys(own, f"it is for --optimizer kfac, not for {optimizer}")
    elif chosen.get("kfac_every", least) < least:
        why = f"with --kfac-every under {least}, every step updates the factors and runs eagerly"
        unusable |= {name: why for name in ("compile", "cuda_graphs") if chosen.get(name)}
    return unusable


def _check_conflicts(settings: TrainConfig) -> None:
    if settings.loss_scale and "fp16" not in f"{settings.precision} {settings.compress}":
        raise UsageError(f"--loss-scale does nothing in {settings.precision}", "add --fp16")
    if settings.nesterov and not settings.momentum:
        raise UsageError("--nesterov needs momentum", "raise --momentum")
    if settings.target_top1 and settings.target_top5:
        raise UsageError("--target-top1 and --target-top5 are both given", "keep one of them")
    if settings.evaluate and not settings.resume:
        raise UsageError("--evaluate has no weights to validate", "add --resume CHECKPOINT")
    if settings.sharpness and not settings.evaluate:
        raise UsageError(
            "--sharpness measures saved weights, and this run would train",
            "add --evaluate --resume CHECKPOINT; or afterwards, run `imagenet18 eval --sharpness`",
        )
    if settings.overlap_step:
        _check_overlap(settings)
    if settings.reduce == "adasum":
        _check_adasum(settings)


def check_sharpness_flags(given: dict[str, Any]) -> None:
    details = [name for name in given if name.startswith("sharpness_")]
    if details and not given.get("sharpness"):
        raise UsageError(f"{flag(details[0])} does nothing alone", "add --sharpness")


def _check_overlap(settings: TrainConfig) -> None:
    if settings.scales_loss(machines=1):
        name, full = ("precision", "fp32") if settings.precision == "fp16" else ("compress", "none")
        raise UsageError(
            f"--overlap-step cannot be used with the loss scale that --{name} fp16 needs: it "
            "updates the first buckets before it can know whether a later one overflows",
            f"add --{name} bf16, or on a V100 or a T4 --{name} {full}; in a schedule, the key is "
            f"'{name}'. Or add --no-overlap-step",
        )
    if settings.clip_grad:
        raise UsageError(
            "--overlap-step cannot be used with --clip-grad: it updates the first buckets before "
            "it can know the norm of the whole gradient",
            "add --clip-grad 0, or --no-overlap-step",
        )


def _check_adasum(settings: TrainConfig) -> None:
    if settings.striped:
        raise UsageError(
            "--reduce adasum cannot be striped: it sends to every machine, and uses no ring",
            "leave out --rings striped",
        )
    if settings.compress == "fp16-residual":
        raise UsageError(
            "--reduce adasum cannot be used with --compress fp16-residual: it weights each step's "
            "gradients anew, so a rounding error that is sent later does not cancel",
            "use --compress fp16",
        )


def check_frozen(config: TrainConfig) -> None:
    if config.freeze_epochs and not (config.pretrained or config.resume or config.bench):
        raise UsageError(
            "the first epochs train only the head, and the rest of the model would be random",
            "add the trainer flag --pretrained NAME|FILE, or --freeze-epochs 0",
        )
