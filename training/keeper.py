"""Saves all that a run is, and restores it so exactly that the run cannot tell."""

from dataclasses import asdict, dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from imagenet18.errors import UsageError
from imagenet18.formats.files import known_fields
from imagenet18.formats.job import RESUME_FILES
from training import checkpoints
from training.data.orders import Protocol
from training.learner import Learner
from training.meter import diverged
from training.world import World

# Weights alone must agree with the run in these. A checkpoint must agree in all of its identity.
_SHAPE_OF_THE_MODEL = ("arch", "blurpool", "classes")


@dataclass
class Position:
    """How far a run has got."""

    epoch: int = 0
    images_done: int = 0  # of this epoch; when all are done, its validation comes next
    steps: int = 0
    images_seen: int = 0
    elapsed: float = 0.0
    best_top5: float = -1.0
    best_top1: float = -1.0


@dataclass
class Keeper:
    learner: Learner
    world: World
    identity: dict[str, Any]  # what every checkpoint says about the run
    logdir: Path
    folder: Path | None  # where this rank writes checkpoints, if it does
    warnings: list[str] = field(default_factory=list)
    _background: checkpoints.Background = field(default_factory=checkpoints.Background)

    def save(self, position: Position, protocol: Protocol, names: list[str]) -> None:
        """Every rank must call this at the same step. Training goes on while it is written."""
        learner = self.learner
        own = self.learner.statistics()
        of_each_rank = self.world.gather(own)
        agreed = bool((of_each_rank == own).all())
        learner.set_statistics(own if agreed else of_each_rank.mean(dim=0))
        if not learner.is_finite():
            raise diverged("the weights or the batch-norm statistics are not finite")
        content = learner.snapshot() if self.folder else {}
        learner.set_statistics(own)

        if checkpoints.LAST not in names:
            content = {"model": content.get("model")}
        elif not agreed:
            content["statistics"] = of_each_rank
        content |= self.identity | {"position": asdict(position), "validation": asdict(protocol)}
        # A residual is replaced at each step and never changed, so it needs no copy.
        residuals = dict(learner.reducer.residuals) if learner.reducer else {}
        residual_file = self._residual_file(position)

        def write() -> None:
            if residuals and checkpoints.LAST in names:
                self._write_residuals(residuals, residual_file)
            if self.folder:
                checkpoints.write_checkpoint(content, self.folder, names)

        self._background.start(write)

    def finish(self) -> None:
        self._background.wait()

    def newest_checkpoint(self) -> str | None:
        """As rank 0 sees it. A damaged one is set aside, lest it be kept as the one before."""
        found = ""
        damaged = []
        for path in (self.logdir / name for name in RESUME_FILES if self.world.rank == 0):
            if path.exists() and checkpoints.is_intact(path.read_bytes()):
                found = str(path)
                break
            if path.exists():
                path.replace(path.with_suffix(".damaged"))
                damaged.append(path.name)
                self.warnings.append(f"{path.name} is damaged, so the run goes on from before it")
        if checkpoints.PREVIOUS in damaged:  # starting over would replace any good copy elsewhere
            raise UsageError(
                f"no checkpoint in {self.logdir} is whole: {', '.join(damaged)} failed the check",
                "resume again, which tries a spare or the fetched copy; else launch a new run",
            )
        return self.world.share(found.encode()).decode() or None

    def restore(self, path: str, only_to_score: bool) -> Position | None:
        """Bare weights have no position, and start the schedule afresh."""
        raw = self.world.share(checkpoints.read_file(path) if self.world.rank == 0 else b"")
        saved = checkpoints.decode_checkpoint(raw, path)
        continuing = "momentum" in saved and not only_to_score
        for key in self.identity if continuing else _SHAPE_OF_THE_MODEL:
            if saved.get(key, self.identity[key]) != self.identity[key]:
                raise UsageError(
                    f"{path} was trained with {_difference(key, saved[key], self.identity[key])}",
                    "resume with the same data and schedule, or start afresh from a final.pt",
                )
        try:
            self.learner.restore(saved)
        except RuntimeError as error:
            detail = str(error).splitlines()[1].strip()[:200]
            arch = self.identity["arch"]
            raise UsageError(f"{path} does not fit this {arch}: {detail}") from error
        if "position" not in saved or not (continuing or only_to_score):
            return None
        position = Position(**known_fields(Position, saved["position"]))
        if continuing:
            if len(saved.get("statistics", [])) == self.world.size:
                self.learner.set_statistics(saved["statistics"][self.world.rank])
            self._restore_residuals(position)
        return position

    def _residual_file(self, position: Position) -> Path:
        return self.logdir / f".residual-{self.world.rank}-of-{self.world.size}-{position.steps:09}"

    def _write_residuals(self, residuals: dict[int, torch.Tensor], path: Path) -> None:
        checkpoints.write_tensors(residuals, path)
        earlier = [f for f in sorted(path.parent.glob(f"{path.name[:-9]}*")) if f < path]
        for old in earlier[: -len(RESUME_FILES)]:
            old.unlink()

    def _restore_residuals(self, position: Position) -> None:
        reducer = self.learner.reducer
        path = self._residual_file(position)
        if not (reducer and reducer.keeps_residual):
            return
        raw = path.read_bytes() if path.exists() else b""
        if int(self.world.sum(torch.tensor(int(checkpoints.is_intact(raw))))) == self.world.size:
            loaded = checkpoints.load_tensors(raw, str(path))
            target = self.world.device.target
            reducer.residuals = {bucket: value.to(target) for bucket, value in loaded.items()}
        else:
            self.warnings.append("these are not the same machines, so the residuals start at zero")


def _difference(key: str, theirs: Any, ours: Any) -> str:
    name = key.replace("_", " ")
    if isinstance(theirs, list):
        pairs = list(zip_longest(theirs, ours))
        at = next(number for number, (old, new) in enumerate(pairs, 1) if old != new)
        theirs, ours = pairs[at - 1]
        name = f"{name}, from number {at} on"
    return f"other {name}: {theirs}, not {ours}"
