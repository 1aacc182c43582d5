"""Copies what a script wrote between this computer and a node's results, or the artifact store."""

import os
from pathlib import Path

from imagenet18.debug import ignoring
from imagenet18.formats import outputs
from imagenet18.formats.files import atomic_write
from imagenet18.formats.outputs import Manifest, folder_name, manifest_name
from imagenet18.parallel import in_parallel
from imagenet18.store.base import MissingError, Store


def download(folder: Path, stores: dict[int, Store], listings: dict[Store, dict[str, int]]) -> None:
    """Downloads the files that each reachable node lists, and then keeps its manifest here."""

    def fetch(key: tuple[int, str]) -> None:
        (node, path), target = key, folder / local_names[key]
        size, modified, _ = manifests[node][path]
        status = target.stat() if target.exists() else None
        if not status or (status.st_size, status.st_mtime_ns) != (size, modified):
            with ignoring(MissingError):  # a live script has deleted it since
                stores[node].download(f"{folder_name(node)}/{path}", target)
                os.utime(target, ns=(modified, modified))

    new = {
        node: outputs.decode_manifest(store.read(manifest_name(node)))
        for node, store in stores.items()
        if manifest_name(node) in listings[store]
    }
    manifests = _local_manifests(folder) | new
    local_names = outputs.local_names(manifests)
    in_parallel(fetch, [key for key in local_names if key[0] in new], width=4)
    for node, manifest in new.items():
        atomic_write(folder / manifest_name(node), outputs.encode_manifest(manifest))


def seed(folder: Path, rank: int, results: Store) -> None:
    """Sends a node the files for its agent to restore, less those that it wrote and still has."""
    if manifests := _local_manifests(folder):
        held = outputs.decode_manifest(results.read(manifest_name(rank)))
        wanted = {
            (node, path)
            for path, node in outputs.merge(manifests, prefer=rank).items()
            if node != rank or held.get(path) != manifests[node][path]
        }
        _upload(folder, manifests, wanted, results, f"{outputs.INCOMING}/")


def upload_all(folder: Path, store: Store) -> None:
    manifests = _local_manifests(folder)
    _upload(folder, manifests, set(outputs.local_names(manifests)), store, "")


def _upload(
    folder: Path, manifests: dict[int, Manifest], files: set[tuple[int, str]], store: Store, to: str
) -> None:
    """Uploads files, and manifests that leave out any that the user has deleted here."""
    local = {key: folder / name for key, name in outputs.local_names(manifests).items()}
    deleted = {key for key in files if not local[key].is_file()}
    names = {key: f"{to}{folder_name(key[0])}/{key[1]}" for key in files - deleted}
    in_parallel(lambda key: store.put(local[key], names[key]), names, width=4)
    for node, manifest in manifests.items():
        kept = {path: entry for path, entry in manifest.items() if (node, path) not in deleted}
        store.write(to + manifest_name(node), outputs.encode_manifest(kept))


def _local_manifests(folder: Path) -> dict[int, Manifest]:
    paths = {outputs.node_of(path.name): path for path in folder.glob("*.json")}
    return {n: outputs.decode_manifest(p.read_bytes()) for n, p in paths.items() if n is not None}
