"""Orders to batches. One stream serves a whole run, so no epoch or phase waits for a restart."""

import signal
from collections.abc import Generator, Iterable, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from imagenet18.agent.lifeline import die_with_parent
from imagenet18.errors import Error
from training.data.orders import Order
from training.data.source import Images, Part

Batch = tuple[Any, torch.Tensor, torch.Tensor]  # its order, uint8 NHWC pixels, labels


def load(
    parts: Mapping[Part, Images], orders: Iterable[Order], workers: int, pin: bool
) -> Generator[Batch, None, None]:
    loader: Iterable[Any] = DataLoader(
        _Renderer(parts),
        sampler=orders,
        batch_size=None,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_start_worker,
    )
    for batch in loader:
        if isinstance(batch, Error):
            raise batch
        yield batch


class _Renderer(Dataset[Batch | Error]):
    def __init__(self, parts: Mapping[Part, Images]) -> None:
        self._parts = parts

    def __getitem__(self, order: Order) -> Batch | Error:
        images = self._parts[order.part]
        pixels = torch.empty(order.shape, dtype=torch.uint8)
        try:
            images.render(order.indices, order.crops(images.sizes(order.indices)), pixels.numpy())
        except Error as error:
            return error  # raised here, it would reach the user wrapped in a traceback
        return order, pixels, torch.from_numpy(images.labels[order.indices])


def _start_worker(_: int) -> None:
    die_with_parent()
    # torchrun signals a rank's whole process group, and the rank needs a few more batches to stop.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
