"""What the ranks run: the built-in trainer, or the user's script."""

import posixpath
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from imagenet18.errors import Error, UsageError
from imagenet18.formats.job import DATA_LINK
from imagenet18.paths import GENERATED_DATA, ON_NODE, absolute
from imagenet18.plan.fleet import Fleet
from imagenet18.plan.options import Options
from imagenet18.store import is_url

DATA_PLACEHOLDER = "<DATA>"


@dataclass(frozen=True)
class Survey:
    """What a dataset on this computer holds, and whether it needs packing."""

    kind: str
    train_images: int
    classes: int | None = None
    val_images: int | None = None
    warnings: list[str] = field(default_factory=list)
    refusal: Error | None = None  # why it cannot be read, and then nothing else is known
    # The rest are of the pack that must be made, if any, and the two sizes are estimates.
    fingerprint: str = ""
    images: int = 0
    bytes: int = 0


class Data(NamedTuple):
    path: str  # as the nodes see it, from their folder
    source: str | None = None  # a path here or a URL, which is copied to `path`
    variants: list[str] | None = None  # the schedule's, in order of need; None for a script's data
    unpacked: str | None = None  # a path on the nodes, which the job links or packs to `path`
    survey: Survey | None = None  # None if it is elsewhere, or has resized copies beside it


@dataclass(frozen=True)
class Code:
    """The user's code, packed for the nodes."""

    archive: bytes = field(repr=False)
    sha256: str
    summary: str


class InitialWeights(NamedTuple):
    """A file on this computer, for node 0 to start from."""

    path: Path
    summary: str
    scratch: TemporaryDirectory[str] | None = None  # holds `path`, for as long as a plan does


@dataclass(frozen=True)
class Workload:
    argv: list[str]  # what follows the launcher's own flags
    env: dict[str, str]
    data: Data | None
    logdir: str = "results"
    script: bool = False  # it runs in the code's folder, and sends no heartbeats
    code: Code | None = None
    weights: InitialWeights | None = None
    packages: tuple[str, ...] = ()  # MODULE=PACKAGE, to install where a node lacks them
    files: dict[str, bytes] = field(default_factory=dict)  # to write in each node's folder
    protected: tuple[str, ...] = ()  # globs of files that it would replace in `logdir`


def place_data(options: Options, fleet: Fleet) -> Data | None:
    """Decides where the nodes find `--data`."""
    if not (data := options.data or (None if options.script else fleet.default_data)):
        return None
    on_nodes = data.startswith(ON_NODE) or not (fleet.data_cache or is_url(data))
    if fleet.packs_data and on_nodes and not (options.script or data in GENERATED_DATA):
        return Data(f"{DATA_LINK}/dataset", unpacked=data.removeprefix(ON_NODE))
    if data in GENERATED_DATA or (fleet.data_cache and data.startswith(ON_NODE)):
        return Data(data.removeprefix(ON_NODE))
    if fleet.data_cache:
        name = posixpath.basename(data.rstrip("/")) if options.script else "dataset"
        return Data(f"{DATA_LINK}/{name}", data)
    if is_url(data):
        raise UsageError("these nodes read their data in place", "give --data FOLDER")
    return Data(absolute(data.removeprefix(ON_NODE)))
