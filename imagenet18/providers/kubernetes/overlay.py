"""Reads `--pod-overlay`, and merges it into a pod template."""

import json
from pathlib import Path
from typing import Any

from imagenet18.documents import read_text
from imagenet18.errors import UsageError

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
            if len(text := text + piece) > _MOST_BYTES:
                raise ValueError("it is over 256 kB with its aliases filled in")
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error
    if len(documents := json.loads(text)) != 1 or not isinstance(found := documents[0], dict):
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
