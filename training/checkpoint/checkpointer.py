"""Saves and restores the model, the optimiser and the data position, for a bit-exact resume."""

import json
from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from imagenet18.errors import UsageError
from imagenet18.formats.files import known_fields
from imagenet18.formats.job import BEFORE_DECAY, RESUME_FILES
from training.checkpoint import files
from training.checkpoint.files import load_tensors
from training.checkpoint.weights import match_saved, settings_beside
from training.data.batches import EvalConfig
from training.data.names import respelled
from training.distributed.world import World
from training.engine.engine import Engine
from training.metrics import diverged

# Weights alone must agree with the run in these. A checkpoint must agree in all of its identity.
_SHAPE_OF_THE_MODEL = ("arch", "blurpool", "classes")


@dataclass
class TrainState:
    """A run's progress."""

    epoch: int = 0
    images_done: int = 0  # of this epoch; when all are done, its validation comes next
    steps: int = 0
    images_seen: int = 0
    elapsed: float = 0.0
    best_top5: float = -1.0
    best_top1: float = -1.0
    extensions: int = 0  # times that it has missed its target and gone on

    def stored(self) -> dict[str, Any]:
        position = asdict(self)
        return {"extensions": position.pop("extensions"), "position": position}


@dataclass
class Checkpointer:
    engine: Engine
    world: World
    identity: dict[str, Any]  # what every checkpoint says about the run
    logdir: Path
    folder: Path | None  # where this rank writes checkpoints, if it does
    warnings: list[str] = field(default_factory=list)
    _writer: files.BackgroundWriter = field(default_factory=files.BackgroundWriter)

    def save(self, state: TrainState, eval_config: EvalConfig, names: list[str]) -> None:
        """Starts writing a checkpoint. Every rank must call this at the same step."""
        engine, device = self.engine, self.world.device
        resumable = files.LAST in names
        self._writer.wait()  # first, so that one snapshot is in memory at a time
        own = engine.bn_stats.get()
        of_each_rank = self.world.all_gather(own) if len(own) else own[None]
        agreed = bool((of_each_rank == own).all())
        engine.bn_stats.set(own if agreed else of_each_rank.mean(dim=0))
        if not engine.is_finite():
            raise diverged("the weights or the batch-norm statistics are not finite")
        live = engine.state(resumable) if self.folder else {}
        if resumable and self.folder and not agreed:
            live["statistics"] = of_each_rank
        if resumable and engine.reducer.residuals:
            live["residuals"] = engine.reducer.residuals
        collect = device.snapshot(live) if live else dict
        engine.bn_stats.set(own)
        about = self.identity | state.stored() | {"validation": asdict(eval_config)}
        residual_file = self._residual_file(state)

        def write() -> None:
            content = collect()
            if residuals := content.pop("residuals", None):
                self._write_residuals(residuals, residual_file)
            if self.folder:
                files.write_checkpoint(content | about, self.folder, names)

        self._writer.start(write)

    def finish(self) -> None:
        self._writer.wait()

    def restore(self, saved: dict[str, Any], path: str, only_to_score: bool) -> TrainState | None:
        """Loads a checkpoint. Returns None for bare weights, which start the schedule afresh."""
        continuing = "optimizer_state" in saved and not only_to_score
        named = respelled(saved.get("class_names", []), self.identity["classes"])
        if set(named) == set(self.identity["classes"]):
            saved["classes"] = named  # so that another order is refused below
        for key in self.identity if continuing else _SHAPE_OF_THE_MODEL:
            if saved.get(key, self.identity[key]) != self.identity[key]:
                raise UsageError(
                    f"{path} was trained with {_difference(key, saved[key], self.identity[key])}",
                    "resume with the same data and schedule, or give the file as --pretrained",
                )
        self.engine.load_weights(saved, path)
        if "position" not in saved or not (continuing or only_to_score):
            return None
        state = TrainState(**known_fields(TrainState, saved["position"]))
        state.extensions = saved.get("extensions", 0)
        if continuing:
            self._load_training_state(saved)
            self._restore_residuals(state)
        return state

    def rewind(self) -> int | None:
        """Loads the checkpoint from before the final decay, if it is there. Returns its epoch."""
        self.finish()
        path = self.logdir / BEFORE_DECAY
        if not self.world.all(self.world.rank > 0 or path.exists()):
            return None
        saved = read_checkpoint(str(path), self.identity["arch"], self.world)
        if any(saved.get(key) != value for key, value in self.identity.items()):
            return None  # another run has left it there
        self.engine.load_weights(saved, str(path))
        self._load_training_state(saved)
        return int(saved["position"]["epoch"])

    def _load_training_state(self, saved: dict[str, Any]) -> None:
        self.engine.load_training_state(saved)
        if len(saved.get("statistics", [])) == self.world.size:
            self.engine.bn_stats.set(saved["statistics"][self.world.rank])

    def _residual_file(self, state: TrainState) -> Path:
        return self.logdir / f".residual-{self.world.rank}-of-{self.world.size}-{state.steps:09}"

    def _write_residuals(self, residuals: dict[int, torch.Tensor], path: Path) -> None:
        files.write_tensors(residuals, path)
        earlier = [f for f in sorted(path.parent.glob(f"{path.name[:-9]}*")) if f < path]
        for old in earlier[: -len(RESUME_FILES)]:
            old.unlink()

    def _restore_residuals(self, state: TrainState) -> None:
        reducer = self.engine.reducer
        path = self._residual_file(state)
        if not reducer.keeps_residual:
            return
        raw = path.read_bytes() if path.exists() else b""
        if self.world.all(files.is_intact(raw)):
            loaded = load_tensors(raw, str(path))
            on_device = {index: part.to(self.world.device.target) for index, part in loaded.items()}
            reducer.residuals = self.engine.gradients.cut_like_buckets(on_device)
        else:
            self.warnings.append("these are not the same machines, so the residuals start at zero")


def newest_checkpoint(logdir: Path, world: World) -> tuple[str | None, list[str]]:
    """Finds rank 0's newest intact checkpoint, and returns it with any warnings.

    A damaged one is renamed, so that it is not kept.
    """
    found = ""
    damaged = []
    paths = [logdir / name for name in RESUME_FILES] if world.rank == 0 else []
    for path in paths:
        if path.exists() and files.is_intact(path.read_bytes()):
            found = str(path)
            break
        if path.exists():
            path.replace(path.with_suffix(".damaged"))
            damaged.append(path.name)
    if files.PREVIOUS in damaged:  # starting over would replace any good copy elsewhere
        raise UsageError(
            f"no checkpoint in {logdir} is whole: {', '.join(damaged)} failed the check",
            "resume again, which tries the replica or the fetched copy; else launch a new run",
        )
    warnings = [f"{name} is damaged, so the run goes on from before it" for name in damaged]
    return world.broadcast(found.encode()).decode() or None, warnings


def read_checkpoint(path: str, arch: str, world: World) -> dict[str, Any]:
    """Returns rank 0's file on every rank, with its weights under the names that `arch` has."""
    raw = world.broadcast(files.read_file(path) if world.rank == 0 else b"")
    saved = files.decode_checkpoint(raw, path)
    if "arch" not in saved:
        saved["model"] = match_saved(saved, arch, path, needs_head=True).tensors
        beside = settings_beside(Path(path).expanduser()) if world.rank == 0 else {}
        saved |= json.loads(world.broadcast(json.dumps(beside).encode()))
        saved |= {key: tuple(saved[key]) for key in ("mean", "std") if key in saved}
    return saved


def _difference(key: str, theirs: Any, ours: Any) -> str:
    name = key.replace("_", " ")
    if isinstance(theirs, list):
        pairs = list(zip_longest(theirs, ours))
        at = next(number for number, (old, new) in enumerate(pairs, 1) if old != new)
        theirs, ours = pairs[at - 1]
        name = f"{name}, from number {at} on"
    return f"other {name}: {theirs}, not {ours}"
