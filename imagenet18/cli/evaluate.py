from typing import Annotated

from typer import Option

from imagenet18.cli.options import (
    Arch,
    CodeFolder,
    Json,
    LabelColumn,
    Labels,
    ModelName,
    Size,
    SkipBad,
    ValOnTest,
    read_model,
    reading,
)
from imagenet18.errors import UsageError
from imagenet18.paths import ON_NODE, located
from imagenet18.remote.tools import call_tool
from imagenet18.runs.models import find_model
from imagenet18.store import is_url
from imagenet18.text import print_json
from imagenet18.views.scores import print_by_class, print_scores


def evaluate(
    source: ModelName = None,
    data: Annotated[
        str | None, Option(metavar="DATA", help="A dataset on this computer. Left out, the run's.")
    ] = None,
    per_class: Annotated[
        bool, Option("--per-class", help="List each class, and the commonest confusions.")
    ] = False,
    size: Size = None,
    rect: Annotated[bool | None, Option("--rect/--square", help="The shape of the crops.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Images that share a rectangle.")] = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    val_on_test: ValOnTest = False,
    skip_bad: SkipBad = False,
    code: CodeFolder = None,
    arch: Arch = None,
    json: Json = False,
) -> None:
    """Score a run's best model, or any other weights, on validation images.

    \b
    Example: imagenet18 eval resnet50.safetensors --data ~/imagenet --size 288 --rect
    """
    model = find_model(source)
    if not (data := data or model.data) or is_url(data) or data.startswith(ON_NODE):
        raise UsageError(
            "there is nothing on this computer to score the weights on", "give --data FOLDER"
        )
    how = reading(labels, label_column=label_column, val_on_test=val_on_test, skip_bad=skip_bad)
    how |= {"size": size, "rect": rect, "batch": batch, "arch": read_model(arch) or model.arch}
    with model.code(code) as (folder, env):
        scores = call_tool("evaluate", folder, env, source=model.source, data=located(data), **how)
    if not per_class:
        del scores["per_class"], scores["confusions"]
    if json:
        print_json(scores)
        return
    if per_class:
        print_by_class(scores)
    print_scores(scores)
