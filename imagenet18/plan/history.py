"""What earlier runs measured, by the hardware and the model that they had."""

from collections.abc import Iterable
from typing import NamedTuple

from imagenet18.formats.record import RunRecord, Speed
from imagenet18.formats.stages import TimedStage
from imagenet18.formats.states import State
from imagenet18.plan.fleet import Fleet
from imagenet18.recipe.settings import TrainConfig

_USUAL_START_UP_SECONDS = 10
_LONGEST_SET_UP_SECONDS = 30  # more is an upload or an install, which the next run finds cached


class Measured(NamedTuple):
    speeds: tuple[Speed, ...] = ()  # the newest first, so that they win ties
    start_up_seconds: float = _USUAL_START_UP_SECONDS  # all of a run's time outside its epochs


def hardware_key(fleet: Fleet, settings: TrainConfig) -> str:
    """Returns a key that runs of the same speed share."""
    key = f"{fleet.key} {settings.device} {settings.arch} {settings.precision}"
    return f"{key} kfac" if settings.optimizer == "kfac" else key


def read_history(records: Iterable[RunRecord]) -> dict[str, Measured]:
    """Returns the measurements by `hardware_key`. The records go oldest first."""
    history: dict[str, Measured] = {}
    for record in (record for record in records if record.speeds):
        earlier = history.get(record.hardware, Measured())
        history[record.hardware] = Measured(
            (*record.speeds, *earlier.speeds), _start_up(record) or earlier.start_up_seconds
        )
    return history


def _start_up(record: RunRecord) -> float | None:
    stages, hours = record.attempts[0].stages, record.progress.get("epoch", {}).get("hours")
    if record.attempt > 1 or record.state != State.SUCCEEDED or not hours:
        return None
    # A checkpoint from --resume brings its own hours along.
    if (idle := stages.get(TimedStage.WORKERS, 0) - 3600 * hours) <= 0:
        return None
    return float(idle + min(stages.get(TimedStage.SET_UP, 0), _LONGEST_SET_UP_SECONDS))
