"""`data`: packs and verifies datasets."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from imagenet18.cli.options import (
    Detach,
    Given,
    Json,
    Requests,
    Yes,
    declared,
    flags_for,
    owners_of,
    read_options,
    with_flags,
)
from imagenet18.declarations import flag
from imagenet18.errors import UsageError
from imagenet18.formats import pack, packing_job
from imagenet18.formats.packing_job import is_web_url
from imagenet18.json_output import print_json
from imagenet18.paths import absolute, located
from imagenet18.plan.options import READING
from imagenet18.providers import FOR_PACKING, PROVIDERS
from imagenet18.recipe.catalog import load_schedule
from imagenet18.store import is_url
from imagenet18.text import amount, plural, say
from imagenet18.training_tools import call_tool

app = typer.Typer(help="Pack and verify datasets.", no_args_is_help=True)

_CLASSIC_VARIANTS = ("-sz/160", "-sz/352", "")
# With --on-aws, prepare takes these of every provider's options, and AWS's own but for a few.
_FOR_ANY_RUN = ("name", "python", "max_cost", "max_hours", "max_restarts")
_NOT_FOR_PACKING = ("efa", "placement_group", "on", "keep")
_MACHINE_DEFAULTS = {name: str(value) for name, value in packing_job.MACHINE.items()} | {
    "region": "that of DEST's bucket"
}


def _is_for_the_machine(name: str) -> bool:
    owners = owners_of(name)
    is_awss = FOR_PACKING in owners and len(owners) < len(PROVIDERS)
    return name in _FOR_ANY_RUN or (is_awss and name not in _NOT_FOR_PACKING)


_FOR_THE_MACHINE = list(filter(_is_for_the_machine, declared()))
_FOR_THE_PACK = ("max_side", *READING)


@app.command()
@with_flags(
    flags_for(_FOR_THE_PACK) | flags_for(_FOR_THE_MACHINE, "With --on-aws", **_MACHINE_DEFAULTS)
)
def prepare(
    given: Given,
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A download as it is: here, in S3, or at a URL.")
    ],
    destination: Annotated[str, Argument(metavar="DEST", help="A new folder, or an S3 prefix.")],
    schedule: Annotated[
        str | None,
        Option(
            metavar="NAME|FILE",
            help="Pack only the sizes that this schedule reads.",
            show_default="160, 352 and full size",
        ),
    ] = None,
    apply_exif: Annotated[
        bool, Option("--apply-exif", help="Turn images as their EXIF says.")
    ] = False,
    shard_images: Annotated[
        int | None,
        Option(min=1, max=2**31, help="The number of images in each shard.", show_default="16,384"),
    ] = None,
    on_aws: Annotated[
        bool, Option(help="Rent one CPU machine beside DEST's bucket, and pack there.")
    ] = False,
    dry_run: Annotated[bool, Option(help="With --on-aws, print the plan.")] = False,
    requests: Requests = False,
    detach: Detach = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Pack a dataset for fast loading. After an interruption, run it again.

    A SOURCE at a URL needs --on-aws.

    \b
    Example: imagenet18 data prepare ~/Downloads/imagenet s3://my-bucket/imagenet
    """
    variants = load_schedule(schedule).variants if schedule else _CLASSIC_VARIANTS
    arguments = read_options(given.only(_FOR_THE_PACK))
    arguments["resolutions"] = pack.resolutions_for(variants)
    arguments |= {"apply_exif": apply_exif, "shard_images": shard_images}
    place = destination.rstrip("/") if is_url(destination) else absolute(destination)
    if on_aws:
        found = _pack_on_aws(source, place, arguments, given, dry_run, requests, detach, yes, json)
    else:
        _refuse_what_needs_a_machine(given, source)
        profile = given.values.get("profile")
        found = call_tool(
            "prepare", source=located(source), destination=place, profile=profile, **arguments
        )
    if found and json:
        print_json(found)
    elif found:
        _summarise(found, f"Packed in {destination}")


def _refuse_what_needs_a_machine(given: Given, source: str) -> None:
    """Raises for a flag that only --on-aws uses. A config's keys may be meant for a launch."""
    if is_web_url(source):
        raise UsageError("a URL is read only with --on-aws", "add it, or download the file first")
    for name in ("dry_run", "requests", "detach", "yes", *_FOR_THE_MACHINE):
        if name in given.typed and name != "profile":
            raise UsageError(f"{flag(name)} is for --on-aws", "add --on-aws, or leave it out")


def _pack_on_aws(
    source: str,
    destination: str,
    arguments: dict[str, Any],
    given: Given,
    dry_run: bool,
    requests: bool,
    detach: bool,
    yes: bool,
    json: bool,
) -> dict[str, Any] | None:
    """Returns the pack's summary. If there is none yet, it prints the plan or the run's status."""
    from imagenet18.cli.launch import is_dry_run, show_dry_run
    from imagenet18.cli.terminal import launch_run, raise_unless_well, show_outcome
    from imagenet18.runs.packing import packing_options, read_summary

    dry_run = is_dry_run(dry_run, requests)
    machine = read_options(given.only(_FOR_THE_MACHINE))
    with packing_options(source, destination, arguments, machine, dry_run) as options:
        if dry_run:
            show_dry_run(options, requests, json)
            return None
        run = launch_run(options, yes, detach)
    if not detach and (summary := read_summary(run)):
        return summary
    show_outcome(run, json)
    raise_unless_well(run)
    return None


@app.command()
@with_flags(flags_for(READING) | flags_for(["profile"], "Options"), read_options)
def check(
    options: dict[str, Any],
    path: Annotated[str, Argument(metavar="PATH", help="A pack, or anything that can be packed.")],
    sheet: Annotated[
        str | None, Option(metavar="FILE.png", help="Draw a contact sheet of labelled crops.")
    ] = None,
    json: Json = False,
) -> None:
    """Verify a pack's checksums, or decode every image of any other dataset.

    \b
    Example: imagenet18 data check ~/imagenet-pack --sheet crops.png
    """
    found = call_tool("check", path=located(path), sheet=sheet and absolute(sheet), **options)
    if json:
        print_json(found)
    else:
        _summarise(found, "Verified")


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
