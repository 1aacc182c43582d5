"""Ranks fleets by their estimated time and cost."""

from collections.abc import Iterable
from typing import NamedTuple

from imagenet18.plan.forecast import Forecast
from imagenet18.plan.plan import Plan

_TIE_SECONDS = 5


class Candidate(NamedTuple):
    plan: Plan
    forecast: Forecast

    @property
    def seconds(self) -> float:
        return self.forecast.expected_seconds

    @property
    def usd(self) -> float:
        """0 if the price is unknown."""
        return self.forecast.usd(self.seconds) or 0

    @property
    def is_retired(self) -> bool:
        return bool(self.plan.fleet.hardware and self.plan.fleet.hardware.retired)

    @property
    def evidence(self) -> str | None:
        return self.plan.evidence.kind if self.plan.evidence else None


def pareto_front(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Returns those that can be rented and that no other beats on both, the fastest first."""
    front: list[Candidate] = []
    for each in sorted(candidates, key=lambda each: (each.usd, each.seconds)):
        is_faster = not front or each.seconds < front[-1].seconds - _TIE_SECONDS
        if each.usd and is_faster and not each.is_retired:
            front.append(each)
    return front[::-1]


def recommend(front: list[Candidate]) -> dict[str, Candidate]:
    """Picks the cheapest, the fastest, and between them the least product of time and cost."""
    if not front:
        return {}
    balanced = min(front[1:-1] or front, key=lambda each: each.seconds * each.usd)
    return {"cheapest": front[-1], "balanced": balanced, "fastest": front[0]}


def cheapest_with_record(candidates: Iterable[Candidate]) -> Candidate | None:
    front = pareto_front(each for each in candidates if each.evidence == "record")
    return front[-1] if front else None
