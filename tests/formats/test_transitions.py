"""The state machine, driven by events in any order."""

import re
from dataclasses import replace
from functools import reduce

from hypothesis import given, settings
from hypothesis import strategies as st

from imagenet18.formats import transitions as t
from imagenet18.formats.attempts import Attempt
from imagenet18.formats.record import Handle, Node, RunRecord
from imagenet18.formats.states import FINAL, State
from tests.support.cli import ROOT

BLANK = RunRecord.blank("a-2", "local", 0, "")
NEW = replace(BLANK, state=State.PROVISIONING, machines=2, attempts=[Attempt(0, 2, hourly_usd=9)])
TIMES = st.floats(-10, 1000)
EVENTS = st.one_of(
    st.sampled_from(["", "busy"]).map(t.Queued),
    st.just(t.Allocated([Node(0, "h", "p", "w", "f", "r")])),
    st.builds(t.NodeProgressed, st.just("booting"), st.sampled_from([None, 0, 1])),
    st.sampled_from([t.Started(), t.Cancelled(), t.Fetched([], {}), t.HandleChanged(Handle("r"))]),
    st.tuples(st.sampled_from(FINAL), TIMES).map(lambda pair: t.Ended(*pair, "why")),
    st.just(t.Placed(["n1"])),
    st.sampled_from([t.Refused(), t.Granted(), t.Timed({"boot": 3}), "requested"]),
    st.builds(t.Held, TIMES),
    st.builds(t.Released, st.booleans()),
    st.sampled_from(["next attempt", "a stale copy", "restarted twice"]),
)


def documented_edges():
    """The arrows of the diagram, where `live` and `ended` stand for their states."""
    groups = {"live": set(State) - set(FINAL), "ended": set(FINAL)}
    arrows = re.findall(r"(\w+) --> (\w+)", (ROOT / "docs/architecture.md").read_text())
    return {(a, b) for x, y in arrows for a in groups.get(x, [x]) for b in groups.get(y, [y])}


EDGES = documented_edges()


@settings(max_examples=300)
@given(st.lists(EVENTS, max_size=25))
def test_any_order_of_events_keeps_the_invariants(events):
    history = [NEW]
    for now, event in enumerate(events, 1):
        old = history[-1]
        if event == "next attempt":
            attempts = [*old.attempts, Attempt(now, 2)]
            later = replace(old, state=State.PROVISIONING, attempts=attempts, released=False)
            later = replace(later, first_attempt=len(attempts))
            event = t.Replaced(later if old.final else old)
        elif event == "requested":
            event = t.Requested(Attempt(now, 2, hourly_usd=4), {"gpus_per_machine": 4})
        elif event == "a stale copy":
            event = t.Replaced(history[len(history) // 2])
        elif event == "restarted twice":
            lost = Attempt(now, 2, hourly_usd=9, ended=now, state=State.LOST)
            event = t.Restarted([lost] * (old.attempt - old.job + 2) + [Attempt(now, 2)])
        history.append(new := t.transition(old, event, old.job, now))

        assert new.state == old.state or (old.state, new.state) in EDGES
        assert new.attempt >= old.attempt
        assert new.attempts[: old.attempt - 1] == old.attempts[:-1]
        if old.final and new.attempt == old.attempt:
            assert new.final
            assert (new.error, new.attempts[-1].ended) == (old.error, old.attempts[-1].ended)
        assert new.final == (new.attempts[-1].ended is not None)
        assert new.final or not new.released
        assert (new.reason is not None) == (new.state == State.QUEUED)
        assert new.seconds(now) >= 0 <= new.usd(now)
        assert t.transition(new, event, old.job, now) == new  # a repeat changes nothing
        assert t.transition(old, event, old.job - 1, now) == old  # and nor does a stale event
    assert RunRecord.decode(history[-1].encode(), "the record") == history[-1]


def test_the_usual_paths():
    def state(*events):
        return reduce(lambda record, event: t.transition(record, event, 1, 1), events, NEW).state

    kept = t.transition(NEW, t.Ended(State.SUCCEEDED, 1, paid_until=600), 1, 1)
    assert t.transition(kept, t.Released(False), 1, 2) == kept  # as when a search finds them
    assert state(t.Allocated([])) == "preparing"
    assert state(t.Queued("busy")) == "queued"
    assert state(t.Queued("busy"), t.Started()) == "running"
    assert state(t.Started(), t.Queued("preempted")) == "queued"
    assert state(t.Started(), t.Ended(State.LOST, 1), t.Cancelled()) == "stopped"
    assert state(t.Started(), t.Ended(State.SUCCEEDED, 1), t.Cancelled()) == "succeeded"


def test_a_restart_in_place_keeps_the_price_and_the_deadline_and_is_no_later_job():
    rented = replace(NEW, attempts=[Attempt(0, 2, hourly_usd=3600, deadline=500, upfront_usd=7)])
    crashed = Attempt(0, 2, ended=40, state=State.FAILED, error="why")
    record = t.transition(rented, t.Restarted([crashed, Attempt(40, 2)]), 1, 50)
    assert (record.attempt, record.attempts[-1].deadline, record.usd(100)) == (2, 500, 107)
    assert t.transition(record, t.Cancelled(), rented.job, 100).state == "stopped"
