"""Kubernetes's options and handle, and the overlay that a user lays over the pods."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from imagenet18.declarations import Scope, option
from imagenet18.documents import read_text
from imagenet18.errors import UsageError
from imagenet18.formats.files import known_fields
from imagenet18.formats.record import Handle, RunRecord
from imagenet18.paths import located
from imagenet18.plan.options import CHANGEABLE, SIZING, seconds_in
from imagenet18.providers.scheduler import SchedulerOptions
from imagenet18.store.s3 import split_url

CONTAINER = "agent"
_FIX = "write a pod's `spec:` and `metadata:`, or just the spec's own keys"
_MOST_BYTES = 1 << 18
_SOURCES = {"emptyDir", "configMap", "persistentVolumeClaim"}  # of our own volumes


def read_overlay(path: str) -> str:
    """Returns a pod template as JSON, so that a resume does not need the file."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            keys = [key.value for key, _ in node.value if key.value != "<<"]
            if twice := [key for key in keys if keys.count(key) > 1]:
                raise yaml.YAMLError(
                    f"it has {twice[0]} twice, from line {node.start_mark.line + 1}"
                )
            return super().construct_mapping(node, deep)

    try:
        documents = [
            each for each in yaml.load_all(read_text(Path(path).expanduser()), Loader) if each
        ]
        text = ""
        for piece in json.JSONEncoder(default=str).iterencode(documents):  # aliases can multiply
            text = text + piece
            if len(text) > _MOST_BYTES:
                raise ValueError("it is over 256 kB with its aliases filled in")
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error
    documents = json.loads(text)
    if len(documents) != 1 or not isinstance(found := documents[0], dict):
        raise UsageError(f"{path} is not one YAML mapping", _FIX)
    if found.pop("kind", "Pod") != "Pod":
        raise UsageError(f"{path} is not a pod", _FIX)
    found.pop("apiVersion", None)
    metadata = found.pop("metadata", None) or {}
    spec = (found["spec"] or {}) if found.keys() == {"spec"} else found
    containers = spec.get("containers", []) if isinstance(spec, dict) else None
    if not isinstance(metadata, dict) or not _are_mappings(containers) or "spec" in spec:
        raise UsageError(f"{path} is not a pod's spec", _FIX)
    for container in containers or []:
        if container.setdefault("name", CONTAINER) != CONTAINER:
            raise UsageError(
                f"{path} has a container named {container['name']}, which would never end",
                f"name it {CONTAINER}; a sidecar is an init container with restartPolicy: Always",
            )
    metadata = {key: metadata[key] for key in ("labels", "annotations") if metadata.get(key)}
    return json.dumps({"metadata": metadata, "spec": spec})


def merge(ours: Any, theirs: Any) -> Any:
    """Merges mappings by key and lists of mappings by name. A null removes a key."""
    if isinstance(theirs, dict):
        ours = ours if isinstance(ours, dict) else {}
        merged = ours | {key: merge(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if theirs and _are_mappings(ours) and _are_mappings(theirs):
        items = {_identity(item): item for item in ours}
        for item in theirs:
            earlier = items.get(_identity(item), {})
            # A variable has one source, and so has a volume.
            is_whole = item.keys() & {"value", "valueFrom"} or (
                earlier.keys() & _SOURCES and not earlier.keys() & item.keys() & _SOURCES
            )
            items[_identity(item)] = item if is_whole else merge(earlier, item)
        return list(items.values())
    return theirs


def _are_mappings(items: Any) -> bool:
    return isinstance(items, list) and all(isinstance(item, dict) for item in items)


def _identity(item: dict[str, Any]) -> str:
    return json.dumps(item.get("mountPath") or item.get("name") or item, sort_keys=True)


def _check_name(name: str) -> None:
    if name and not re.fullmatch(r"[a-z\d]([a-z\d.-]{0,251}[a-z\d])?", name, re.ASCII):
        raise ValueError("a Kubernetes name has lower-case letters, digits, '-' and '.'")


def _check_image(image: str) -> None:
    if not re.fullmatch(r"\w[\w.:/@+-]*", image, re.ASCII):
        raise ValueError("write [REGISTRY/]NAME[:TAG]")


def _check_size(size: str) -> None:
    if not re.fullmatch(r"[1-9]\d*[MGT]i?", size, re.ASCII):
        raise ValueError("give a size as Kubernetes does, such as 512Mi or 16Gi")


def _check_timeout(text: str) -> None:
    if seconds_in(text) < 5:
        raise ValueError("give a time of 5 s or more, such as 10m")


@dataclass(frozen=True)
class KubernetesOptions(SchedulerOptions):
    context: str | None = option(
        None, "Use this kubectl context.", "NAME", left_out="the current one", **SIZING
    )
    namespace: str | None = option(
        None,
        "Create the Job in this namespace.",
        "NAME",
        left_out="the context's",
        check=_check_name,
    )
    image: str | None = option(
        None,
        "The container image, which must have torch.",
        "IMAGE",
        check=_check_image,
        **CHANGEABLE,
    )
    volume: str | None = option(
        None,
        "Keep results and data on this PersistentVolumeClaim, at /volume.",
        "CLAIM",
        check=_check_name,
    )
    queue: str | None = option(
        None, "Submit to this Kueue queue.", "NAME", check=_check_name, **CHANGEABLE
    )
    pod_overlay: str | None = option(
        None, "Merge this YAML into the pods' spec.", "FILE", anchor=read_overlay, **CHANGEABLE
    )
    memory: str | None = option(
        None,
        "The memory to request for each pod, with its /dev/shm.",
        "SIZE",
        left_out="16Gi a GPU",
        check=_check_size,
        **CHANGEABLE,
    )
    shm: str | None = option(
        None,
        "The size of each pod's /dev/shm.",
        "SIZE",
        left_out="8Gi a GPU",
        check=_check_size,
        **CHANGEABLE,
    )
    start_timeout: str = option(
        "10m",
        "Give up if only some pods have started after this long.",
        "TIME",
        check=_check_timeout,
        **CHANGEABLE,
    )
    wheelhouse: str | None = option(None, "", anchor=located)  # described with the other providers'
    output: str | None = option(
        None, "", check=lambda url: url and split_url(url), scope=Scope.FIND
    )
    profile: str | None = option(None, "", scope=Scope.FIND)
    region: str | None = option(None, "", scope=Scope.FIND)


@dataclass(frozen=True)
class KubernetesHandle(Handle):
    context: str | None = None  # as at the launch, since kubectl's current one may change
    namespace: str | None = None
    job: str = ""
    exclusive: bool = False  # the volume can be mounted on one node at a time
    signs_cache: bool = False  # so the Job has a Secret, even without --secret
    active: bool = False  # the Job may exist
    has_files: bool = False  # the run is known to have written to the volume
    image: str | None = None  # the last one that is known to start, for the transfer pod

    @classmethod
    def of(cls, record: RunRecord) -> Self:
        return cls(**known_fields(cls, record.handle))
