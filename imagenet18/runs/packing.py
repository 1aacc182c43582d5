"""Makes `data prepare --on-aws` an ordinary run of a script, and reads that script's answer."""

import gzip
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from imagenet18 import bundle
from imagenet18.debug import ignoring
from imagenet18.errors import Error, UsageError
from imagenet18.formats import packing_job
from imagenet18.formats.job import NO_RESTART_VARIABLE
from imagenet18.formats.outputs import RESULTS_FOLDER
from imagenet18.formats.packing_job import URL_VARIABLE, PackingJob, is_web_url, public_url
from imagenet18.plan.code import MAX_BYTES
from imagenet18.plan.fleet import Spec
from imagenet18.plan.options import Options
from imagenet18.providers import FOR_PACKING, get_provider, load_options
from imagenet18.runs.run import Run
from imagenet18.store import is_url, s3
from imagenet18.text import amount, warn
from imagenet18.web import check_url, download_size

_SCRIPT = "prepare.py"
_PACKAGES = (
    "beautifulsoup4 numpy opencv-python-headless pillow pyarrow pyyaml rich scipy simplejpeg"
)


@contextmanager
def packing_options(
    source: str, destination: str, arguments: dict[str, Any], given: dict[str, Any], offline: bool
) -> Iterator[Options]:
    """Yields the run's options, whose code is in a temporary folder.

    `arguments` are the `prepare` tool's, and `given` are the user's options for the machine.
    """
    _check_places(source, destination)
    values = packing_job.MACHINE | given
    if not (offline or values.get("region")):
        values["region"] = _bucket_region(destination, values.get("profile"))
    if not is_web_url(source):
        values["node_reads"] = [source := source.rstrip("/")]
    else:
        values["download_gb"] = 0 if offline else (download_size(source) or 0) / 1e9
        if source != public_url(source):
            os.environ[URL_VARIABLE] = source  # where a run's secrets are read from
            values["secret"], source = [URL_VARIABLE], public_url(source)
    env = ["PYTHONPATH=.."]  # the node's folder, which has `training/`
    env.append(f"{NO_RESTART_VARIABLE}={os.EX_DATAERR}")
    if region := values.get("region"):  # an S3 gateway endpoint serves only its own region's name
        env.append(f"AWS_DEFAULT_REGION={region}")
    with TemporaryDirectory(prefix="imagenet18-") as code:
        options = load_options(values | {"provider": FOR_PACKING}).changed(
            machines=1,
            gpus_per_machine=1,
            code=code,
            script=_SCRIPT,
            trainer_flags=[source, destination],
            pip=_PACKAGES.split(),
            env=env,
            node_writes=[destination],
        )
        scratch = f"{get_provider(options).plan(Spec()).data_cache}/packing"
        job = PackingJob(arguments, scratch, _copy_tables(arguments.get("labels", []), Path(code)))
        Path(code, packing_job.FILE).write_text(json.dumps(asdict(job)))
        shutil.copyfile(bundle.ROOT / "training/tools/prepare_script.py", Path(code, _SCRIPT))
        yield options


def read_summary(run: Run) -> dict[str, Any] | None:
    """Returns the pack's summary, if the run has made it. Raises the error of bad data."""
    path = run.folder / RESULTS_FOLDER / packing_job.ANSWER_FILE
    if not path.is_file():
        return None
    answer: dict[str, Any] = json.loads(path.read_bytes())
    if "problem" in answer:
        raise UsageError(answer["problem"], answer["fix"])
    return answer


def _check_places(source: str, destination: str) -> None:
    if is_web_url(source):
        check_url(source)
    elif not (is_url(source) and source.startswith("s3://")):
        raise UsageError(
            f"--on-aws needs a SOURCE in S3 or at an http(s) URL, and {source} is neither",
            "leave out --on-aws to pack it here, or copy it to S3 first",
        )
    if not (is_url(destination) and destination.startswith("s3://")):
        raise UsageError(
            f"--on-aws needs a DEST in S3, and {destination} is not", "write s3://BUCKET/PREFIX"
        )


def _bucket_region(url: str, profile: str | None) -> str | None:
    """Returns None on any error, which the launch's checks then meet and explain."""
    from botocore.exceptions import BotoCoreError, ClientError

    with ignoring(BotoCoreError, ClientError, Error):
        head = s3.open_url(url, profile, None).client.head_bucket(Bucket=s3.split_url(url)[0])
        return head.get("BucketRegion") or None
    return None


def _copy_tables(labels: list[str], code: Path) -> dict[str, str]:
    """Copies each --labels into the code's folder, compressed to stay within its limit."""
    copies, size = dict[str, str](), 0
    for number, path in enumerate(map(Path, labels)):
        if not path.exists():
            warn(f"Warning: there is no {path} here, so {path.name} is looked for in SOURCE.")
            continue
        copy = code / f"labels-{number}.gz"
        try:
            with path.open("rb") as table, gzip.open(copy, "wb", compresslevel=6) as packed:
                shutil.copyfileobj(table, packed)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        if (size := size + copy.stat().st_size) > 0.99 * MAX_BYTES:
            raise UsageError(
                f"--labels come to {amount(size)} compressed, which is too much to send",
                f"move {path.name} into SOURCE, and give its name",
            )
        copies[str(path)] = copy.name
    return copies
