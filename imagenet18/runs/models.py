"""Finds the model that a user names, with its code, and readies a run's first weights."""

import hashlib
import io
import re
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from imagenet18.agent import redaction
from imagenet18.errors import Error
from imagenet18.formats.event_types import Start, read_events, select
from imagenet18.formats.job import CODE_FILE, INITIAL_WEIGHTS
from imagenet18.paths import absolute, is_model_name, located, names_a_file
from imagenet18.plan.options import Options
from imagenet18.plan.script_options import parse_env, read_secrets
from imagenet18.plan.workload import Code, InitialWeights
from imagenet18.recipe.architectures import is_users
from imagenet18.recipe.flags import parse_flags
from imagenet18.runs import registry
from imagenet18.runs.fetch import checkpoint_in, weights_of
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run
from imagenet18.text import amount
from imagenet18.training_tools import call_tool


class Model(NamedTuple):
    source: str  # a path here, or a name on the Hub
    run: Run | None = None
    data: str | None = None  # what it was trained on

    @contextmanager
    def code(self, folder: str | None) -> Iterator[tuple[str | None, dict[str, str]]]:
        """Yields the folder of the user's code, and its variables: the run's, or else `folder`."""
        with unpacked(launched_code(self.run) if self.run else None) as launched:
            env = parse_env(self.run.options.env) if self.run else {}
            yield launched or (folder and absolute(folder)), env

    @property
    def arch(self) -> str | None:
        return parse_flags(self.run.record.trainer_flags)[0].get("arch") if self.run else None


def find_model(
    name: str | None, where: Options | None = None, last: bool = False, search: bool = True
) -> Model:
    """Without `search`, only this computer's runs count, and any other word is timm's."""
    if name and (Path(name).expanduser().is_file() or not registry.is_known(name)):
        folder = Path(absolute(name))
        # A run is often named after its dataset's folder.
        if search and _holds_only_data(folder) and registry.has_given_name(name):
            return _of_run(name, where, last)
        if folder.is_dir():
            starts = select(read_events(folder, skip_steps=True), Start)
            data = starts[-1]["data"] if starts else None
            data = data if data and located(data) == data else None  # never a relative path
            return Model(str(checkpoint_in(folder, last) or folder), data=data)
        if is_model_name(name) and (not search or re.search(r"[/:]|\.[a-z]", name)):
            return Model(name)
        if names_a_file(name) or not search:
            return Model(absolute(name))
    return _of_run(name, where, last)


def _holds_only_data(folder: Path) -> bool:
    has_model = checkpoint_in(folder, False) or (folder / "config.json").exists()
    return folder.is_dir() and not has_model


def _of_run(name: str | None, where: Options | None, last: bool) -> Model:
    observe(run := registry.find_run(name, where))
    # With these, a job packed the data itself, and the source alone does not give its split.
    packed_by_job = run.options.reading().keys() - {"skip_bad"}
    data = None if packed_by_job else run.options.data or run.record.data
    return Model(str(weights_of(run, last)), run, data)


class Pretrained:
    """The weights of --pretrained, in a temporary file that nodes can read with torch alone."""

    def __init__(self, flags: dict[str, Any], options: Options, code: Code | None) -> None:
        model = find_model(flags["pretrained"], search=False)
        scratch = tempfile.TemporaryDirectory(prefix="imagenet18-")
        path = Path(scratch.name, INITIAL_WEIGHTS)
        arguments = {"source": model.source, "arch": flags.get("arch"), "output": str(path)}
        self.about = call_with_code("check_weights", options, code, **arguments)
        summary = f"{flags['pretrained']}, {amount(path.stat().st_size)}"
        self.weights = InitialWeights(path, summary, scratch)


def resume_file_to_send(path: Path) -> InitialWeights:
    """Returns the file to send for --resume. It goes alone, so any JSON beside it is merged in."""
    described = any(path.with_name(name).is_file() for name in (f"{path.name}.json", "config.json"))
    if described and find_spec("torchvision"):
        scratch = tempfile.TemporaryDirectory(prefix="imagenet18-")
        merged = Path(scratch.name, INITIAL_WEIGHTS)
        call_tool("merge_settings", source=str(path), output=str(merged))
        if merged.exists():
            return InitialWeights(merged, str(path), scratch)
    return InitialWeights(path, str(path))


def call_with_code(
    tool: str, options: Options, code: Code | None, **arguments: Any
) -> dict[str, Any]:
    """Calls a tool that builds the model `arch`, with the user's code if that is theirs."""
    env = parse_env(options.env) | redaction.environment(read_secrets(options.secret))
    with unpacked(code if is_users(arguments["arch"] or "") else None) as folder:
        return call_tool(tool, folder, env, **arguments)


def launched_code(run: Run) -> Code | None:
    """Returns the user's code as it was launched, from the run's folder or its artifact store."""
    if not (sha256 := run.record.code):
        return None
    path, store = run.folder / CODE_FILE, run.artifact_store
    archive = path.read_bytes() if path.exists() else store.read(CODE_FILE) if store else b""
    if hashlib.sha256(archive).hexdigest() != sha256:
        raise Error(
            f"{path}, the code that was launched, is missing or damaged", "launch a new run"
        )
    return Code(archive, sha256, f"as it was launched, {amount(len(archive))} compressed")


@contextmanager
def unpacked(code: Code | None) -> Iterator[str | None]:
    """Yields a temporary folder that holds the code as the nodes get it."""
    if not code:
        yield None
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(fileobj=io.BytesIO(code.archive)) as tar,
    ):
        tar.extraction_filter = lambda member, _: member  # our own archive, checked by its hash
        tar.extractall(folder)
        yield folder
