"""The published results that stand behind the built-in schedules."""

from typing import Literal, NamedTuple


class Evidence(NamedTuple):
    """Why a run can be expected to reach its accuracy."""

    kind: Literal["record", "reconstructed", "untested"]
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"


# By the built-in schedule's name. Its file has the source.
PUBLISHED = {
    "1": Evidence("reconstructed", "a DAWNBench entry with these phases had 93.02% top-5"),
    "4": Evidence("record", "93.01% top-5 on ImageNet, in DAWNBench, 2018"),
    "8": Evidence("record", "93.01% top-5 on ImageNet, in DAWNBench, 2018"),
    "16": Evidence("record", "93.11% top-5 on ImageNet, in DAWNBench, 2018"),
    "fast": Evidence("reconstructed", "from Alibaba's DAWNBench entry, with 93% top-5"),
    "ffcv-40": Evidence("reconstructed", "from FFCV's example, with 93.2% top-5"),
}

# After each epoch of the 2018 records' DAWNBench entries, cut off where each first passed 93%.
_TOP5 = {
    "4": """
        14.5 34.4 41.1 45.3 51.0 55.2 57.1 53.2 58.0 66.2 63.6 69.4 72.1 77.6 75.6 78.9 80.2
        82.3 80.2 83.0 86.4 88.2 89.8 89.9 90.4 91.1 91.3 93.0 93.0
    """,
    "8": """
        12.4 31.9 37.0 45.2 46.6 52.0 62.9 57.7 56.3 38.4 63.2 60.3 69.1 76.8 75.0 77.1 73.6
        78.4 83.5 83.6 86.0 88.4 89.7 89.8 90.3 90.2 90.8 91.2 91.3 93.0
    """,
    "16": """
        13.9 25.0 24.5 49.3 53.8 45.9 65.6 48.3 65.1 62.7 63.6 62.0 62.7 56.1 63.6 59.6 78.2
        79.9 76.3 87.3 88.7 89.1 89.1 88.5 89.5 88.4 89.4 89.5 89.2 89.3 88.7 91.2 91.3 91.3
        91.5 91.4 91.4 93.1
    """,
}


def record_top5(schedule: str, epoch: int) -> float | None:
    scores = _TOP5.get(schedule, "").split()
    return float(scores[epoch]) if epoch < len(scores) else None
