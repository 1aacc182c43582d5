"""Decides which of a pack's images to keep decoded, once for each node, and sets that up."""

import os
import sys
from collections import Counter

from imagenet18.recipe.schedule import Epoch
from imagenet18.text import amount
from training.data import shared_memory
from training.data.packed import PackedImages
from training.data.source import Dataset
from training.distributed.world import World

_SHARE_OF_ROOM = 0.6  # the rest is for the pack's own pages, the batches and the model
_LEAST_USES = 2


def keep_decoded(dataset: Dataset, epochs: tuple[Epoch, ...], wish: str, world: World) -> list[str]:
    """Sets up the cache, and returns notes on it. A batch's pixels are the same either way."""
    uses = Counter(dataset.parts["train", epoch.data.trndir] for epoch in epochs if dataset.packed)
    if wish == "off" or not uses or sys.platform != "linux":
        return []
    leader = world.local_rank == 0
    room = shared_memory.room() * _SHARE_OF_ROOM
    notes = []
    for number, (images, count) in enumerate(uses.items()):
        if not isinstance(images, PackedImages) or not images.needs_decoding:
            continue
        # The ranks of a node share a launcher, and so its process id.
        owner = os.getppid() if world.size > 1 else os.getpid()
        path = shared_memory.FOLDER / f"imagenet18-{owner}-{number}"
        size = images.decoded_bytes
        # With a global shuffle, a node meets only its share of the images in each epoch.
        pays = wish == "on" or count >= _LEAST_USES * world.machines
        if leader:
            path.unlink(missing_ok=True)
            if pays and size <= room:
                room -= size
                path.touch(mode=0o600, exist_ok=False)
                os.truncate(path, size)
        world.barrier()
        if kept := path.exists():
            images.keep_decoded_in(path)
        world.barrier()
        if leader:
            path.unlink(missing_ok=True)
        why = "there is no room for" if pays else "too few epochs would reuse"
        pixels = f"{amount(size)} of pixels"
        if kept:
            verdict = f"stay decoded in memory: {pixels}"
        else:
            verdict = f"are decoded each time: {why} {pixels}"
        notes.append(f"The images of {images.name} {verdict}")
    return notes
