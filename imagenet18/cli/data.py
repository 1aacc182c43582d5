from typing import Annotated, Any

import typer
from typer import Argument, Option

from imagenet18.cli.options import (
    Json,
    LabelColumn,
    Labels,
    MaxSide,
    Profile,
    SkipBad,
    ValFraction,
    ValOnTest,
    reading,
)
from imagenet18.formats import pack
from imagenet18.paths import absolute, located
from imagenet18.recipe.catalog import load_schedule
from imagenet18.remote.tools import call_tool
from imagenet18.store import is_url
from imagenet18.text import amount, plural, print_json, say

app = typer.Typer(help="Pack and verify datasets.", no_args_is_help=True)

_CLASSIC_VARIANTS = ("-sz/160", "-sz/352", "")


@app.command()
def prepare(
    source: Annotated[str, Argument(metavar="SOURCE", help="A download as it is, here or in S3.")],
    destination: Annotated[str, Argument(metavar="DEST", help="A new folder, or an S3 prefix.")],
    schedule: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="Pack only its sizes. Left out: 160, 352, full."),
    ] = None,
    max_side: MaxSide = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    val_fraction: ValFraction = None,
    val_on_test: ValOnTest = False,
    skip_bad: SkipBad = False,
    apply_exif: Annotated[
        bool, Option("--apply-exif", help="Turn images as their EXIF says.")
    ] = False,
    shard_images: Annotated[int | None, Option(min=1, max=2**31, help="Left out, 16,384.")] = None,
    profile: Profile = None,
    json: Json = False,
) -> None:
    """Decode every image, and pack the dataset for fast loading. Run it again to continue.

    \b
    Example: imagenet18 data prepare ~/Downloads/imagenet s3://my-bucket/imagenet
    """
    variants = load_schedule(schedule).variants if schedule else _CLASSIC_VARIANTS
    found = call_tool(
        "prepare",
        source=located(source),
        destination=destination.rstrip("/") if is_url(destination) else absolute(destination),
        resolutions=pack.resolutions_for(variants),
        max_side=max_side,
        **reading(
            labels,
            label_column=label_column,
            val_fraction=val_fraction,
            val_on_test=val_on_test,
            skip_bad=skip_bad,
        ),
        apply_exif=apply_exif,
        shard_images=shard_images,
        profile=profile,
    )
    if json:
        print_json(found)
    else:
        _summarise(found, f"Packed in {destination}")


@app.command()
def check(
    path: Annotated[str, Argument(metavar="PATH", help="A pack, or anything that can be packed.")],
    sheet: Annotated[str | None, Option(metavar="FILE.png", help="Draw labelled crops.")] = None,
    labels: Labels = None,
    label_column: LabelColumn = None,
    val_fraction: ValFraction = None,
    val_on_test: ValOnTest = False,
    skip_bad: SkipBad = False,
    profile: Profile = None,
    json: Json = False,
) -> None:
    """Verify a pack's checksums, or decode every image of any other dataset.

    \b
    Example: imagenet18 data check ~/imagenet-pack --sheet crops.png
    """
    options = reading(
        labels,
        label_column=label_column,
        val_fraction=val_fraction,
        val_on_test=val_on_test,
        skip_bad=skip_bad,
        profile=profile,
    )
    found = call_tool("check", path=located(path), sheet=sheet and absolute(sheet), **options)
    if json:
        print_json(found)
    else:
        _summarise(found, "Sound")


def _summarise(found: dict[str, Any], verdict: str) -> None:
    line = (
        f"{verdict}: {len(found['classes']):,} classes, {found['train_images']:,} training and "
        f"{found['val_images']:,} validation images"
    )
    if "bytes" in found:
        line += f", {amount(found['bytes'])} at sizes {', '.join(found['resolutions'])}"
    if found["skipped"]:
        line += f"; {plural(len(found['skipped']), 'damaged file')} left out"
    say(line)
