"""Times a plan's model on this computer, for an estimate that no earlier run can give."""

import json
from dataclasses import fields, replace
from typing import Any

from imagenet18.formats.record import Speed
from imagenet18.plan.training import Training
from imagenet18.recipe.flags import to_flags
from imagenet18.recipe.settings import TrainConfig
from imagenet18.training_tools import call_tool


def time_steps(training: Training) -> tuple[Speed, ...]:
    unset: dict[str, Any] = dict.fromkeys(("pretrained", "resume", "bench", "schedule"))
    unset |= dict.fromkeys(("evaluate", "auto_resume", "spare", "striped"), False)
    unset |= {f.name: f.default for f in fields(TrainConfig) if f.name.startswith("sharpness")}
    settings = replace(
        training.settings,
        phases=json.dumps(training.schedule.written),
        lr=1e-6,  # random weights on noise could diverge, which would end the timing
        freeze_epochs=0,
        **unset,
    )
    passes = {epoch.data.size: epoch.batch // epoch.passes for epoch in training.epochs}
    found = call_tool("time_steps", argv=to_flags(settings), batches=list(passes.items()))
    return tuple(Speed(machines=1, world=1, **each) for each in found["speeds"])
