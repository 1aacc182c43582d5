"""Reads this node's network traffic and this rank's GPU memory, for the log."""

import time
from pathlib import Path

from training.devices.base import Device

_COUNTERS = Path("/proc/net/dev")


class SystemMetrics:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._last = time.monotonic(), *_traffic()

    def read(self) -> dict[str, float]:
        """Returns memory, and mean traffic since the last call. EFA's traffic is not counted."""
        before = self._last
        self._last = (time.monotonic(), *_traffic())
        seconds, received, sent = (new - old for new, old in zip(self._last, before, strict=True))
        traffic = {"received_gbit": received * 8e-9 / seconds, "sent_gbit": sent * 8e-9 / seconds}
        return traffic | self._device.memory()


def _traffic() -> tuple[int, int]:
    lines = _COUNTERS.read_text().splitlines()[2:] if _COUNTERS.exists() else []
    rows = [line.partition(":")[2].split() for line in lines if not line.strip().startswith("lo:")]
    return sum(int(row[0]) for row in rows), sum(int(row[8]) for row in rows)
