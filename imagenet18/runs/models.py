"""Finds the model that a user names: a run, a file, a folder, or a name on the Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from imagenet18.formats.event_types import Start, read_events, select
from imagenet18.paths import absolute, is_model_name, located, names_a_file
from imagenet18.plan.options import Options
from imagenet18.plan.script_options import parse_env
from imagenet18.recipe.flags import parse_flags
from imagenet18.runs import registry
from imagenet18.runs.code import launched_code, unpacked
from imagenet18.runs.fetch import checkpoint_in, weights_of
from imagenet18.runs.observe import observe
from imagenet18.runs.run import Run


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
