"""Copies what a script wrote between this computer and a node's results, or the artifact store."""

from pathlib import Path

from imagenet18.debug import ignoring
from imagenet18.formats import outputs
from imagenet18.formats.files import atomic_write
from imagenet18.formats.outputs import Manifest, folder_name, manifest_name
from imagenet18.parallel import in_parallel
from imagenet18.store.base import MissingError, Store
from imagenet18.store.output_files import move_obstacle, place


def download(folder: Path, stores: dict[int, Store], listings: dict[Store, dict[str, int]]) -> None:
    """Downloads the files that each reachable node lists, and then keeps its manifest here."""

    def fetch(key: tuple[int, str]) -> None:
        (node, path), root = key, folder / roots[key]
        with ignoring(MissingError):  # a live script has deleted it since
            name, stamp = f"{folder_name(node)}/{path}", manifests[node][path].stamp
            place(stores[node], name, root, path, stamp)

    new = {
        node: outputs.decode_manifest(store.read(manifest_name(node)))
        for node, store in stores.items()
        if manifest_name(node) in listings[store]
    }
    manifests = _local_manifests(folder) | new
    roots = {key: root for key, root in outputs.local_folders(manifests).items() if key[0] in new}
    for (_, path), root in roots.items():
        move_obstacle(folder / root, path, folder / outputs.REPLACED_FOLDER)
    in_parallel(fetch, roots, width=4)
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
    _upload(folder, manifests, set(outputs.current(manifests)), store, "")


def _upload(
    folder: Path, manifests: dict[int, Manifest], files: set[tuple[int, str]], store: Store, to: str
) -> None:
    """Uploads files, and manifests that leave out any that the user has deleted here."""
    local = {key: folder / root / key[1] for key, root in outputs.local_folders(manifests).items()}
    links = {(node, path) for node, path in files if manifests[node][path].stamp.link}
    deleted = {
        key for key in files if not (Path.is_symlink if key in links else Path.is_file)(local[key])
    }
    names = {key: f"{to}{folder_name(key[0])}/{key[1]}" for key in files - deleted - links}
    in_parallel(lambda key: store.put(local[key], names[key]), names, width=4)
    for node, manifest in manifests.items():
        kept = {path: entry for path, entry in manifest.items() if (node, path) not in deleted}
        store.write(to + manifest_name(node), outputs.encode_manifest(kept))


def _local_manifests(folder: Path) -> dict[int, Manifest]:
    paths = {outputs.node_of(path.name): path for path in folder.glob("*.json")}
    return {n: outputs.decode_manifest(p.read_bytes()) for n, p in paths.items() if n is not None}
