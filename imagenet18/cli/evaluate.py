from typing import Annotated, Any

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
from imagenet18.json_output import print_json
from imagenet18.paths import ON_NODE, located
from imagenet18.recipe.conflicts import check_sharpness_flags
from imagenet18.recipe.settings import TrainConfig, read_setting
from imagenet18.runs.models import find_model
from imagenet18.store import is_url
from imagenet18.training_tools import call_tool
from imagenet18.views.scores import print_by_class, print_scores

_SHARPNESS = "With --sharpness"


def evaluate(
    source: ModelName = None,
    data: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="Score on this dataset, which must be on this computer.",
            show_default="the run's",
        ),
    ] = None,
    per_class: Annotated[
        bool, Option("--per-class", help="List each class, and the commonest confusions.")
    ] = False,
    sharpness: Annotated[
        bool, Option("--sharpness", help="Also find the largest eigenvalue of the loss's Hessian.")
    ] = False,
    sharpness_images: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The images in the sample.",
            show_default=str(TrainConfig.sharpness_images),
            rich_help_panel=_SHARPNESS,
        ),
    ] = None,
    sharpness_tolerance: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="The relative residual at which it stops.",
            show_default=str(TrainConfig.sharpness_tolerance),
            rich_help_panel=_SHARPNESS,
        ),
    ] = None,
    sharpness_iterations: Annotated[
        int | None,
        Option(
            metavar="N",
            help="The most iterations to run.",
            show_default=str(TrainConfig.sharpness_iterations),
            rich_help_panel=_SHARPNESS,
        ),
    ] = None,
    size: Size = None,
    rect: Annotated[
        bool | None,
        Option(
            "--rect/--square",
            help="Crop rectangles, grouped by shape, or squares.",
            show_default="as it was validated",
        ),
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            min=1, help="How many images share a rectangle.", show_default="as it was validated"
        ),
    ] = None,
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
    sharpness_settings = _read_sharpness(
        sharpness,
        sharpness_images=sharpness_images,
        sharpness_tolerance=sharpness_tolerance,
        sharpness_iterations=sharpness_iterations,
    )
    model = find_model(source)
    if not (data := data or model.data) or is_url(data) or data.startswith(ON_NODE):
        raise UsageError(
            "there is nothing on this computer to score the weights on", "give --data FOLDER"
        )
    how = reading(labels, label_column=label_column, val_on_test=val_on_test, skip_bad=skip_bad)
    how |= {"size": size, "rect": rect, "batch": batch, "arch": read_model(arch) or model.arch}
    how |= {"sharpness": sharpness_settings}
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


def _read_sharpness(wanted: bool, **options: float | None) -> dict[str, Any] | None:
    """Returns the trainer's settings that the options give, or None without --sharpness."""
    given = {name: read_setting(name, v) for name, v in options.items() if v is not None}
    check_sharpness_flags(given | {"sharpness": wanted})
    return given if wanted else None
