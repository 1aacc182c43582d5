"""Which rank a failure is blamed on, when NCCL ends or stalls the healthy ones too."""

from dataclasses import replace

from imagenet18.agent.workers import watchdog_abort
from imagenet18.formats.attempts import conclude, final_statuses
from imagenet18.formats.states import Failure, NodeStatus, State, root_cause

PREFIX = "[E1226 05:00:00.000 ProcessGroupNCCL.cpp:1895] [PG ID 0 PG GUID 0(default_pg) Rank 1]"
ENDED = f"{PREFIX} Process group watchdog thread terminated with exception:"
LOG = f"""
[rank1]:{ENDED} NCCL error: remote process exited or there was a network error
[rank2]:{PREFIX} Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)
[rank13]:{ENDED} CUDA error: uncorrectable ECC error encountered
"""


def failed(failure):
    return NodeStatus("failed", 0, failure)


def stalled(rank, tick):
    return Failure("no progress for 300 s", 0, rank, tick=tick, doing="computing")


def test_a_rank_that_the_watchdog_ended_is_not_blamed_for_a_node_lost_later():
    for rank in (1, 2):
        seen = conclude(
            [failed(watchdog_abort(LOG, rank, time=1)), NodeStatus.lost("it is gone", 5)]
        )
        assert (seen.state, seen.error) == ("lost", "node 1: it is gone")


def test_a_cuda_error_is_the_ranks_own():
    seen = conclude([failed(watchdog_abort(LOG, rank, time=rank)) for rank in (1, 13)])
    assert seen.error.startswith("rank 13, on node 1: NCCL's watchdog ended it: CUDA error")
    assert watchdog_abort(LOG, 3, time=0) is None


def test_a_stall_names_only_what_is_behind():
    def on_one_node(ranks):
        cause, tied = root_cause([stalled(*rank) for rank in ranks])
        return failed(replace(cause, rank=None) if tied else cause)

    def error(*nodes):
        return conclude(list(map(on_one_node, nodes))).error

    nobody = "no progress for 300 s, and no one rank is behind: each is computing"
    assert error([(0, 7), (1, 7)], [(2, 7), (3, 7)]) == nobody
    assert error([(0, 7)], [(1, 7)]) == nobody
    assert error([(0, 7), (1, 7)], [(2, 6), (3, 6)]) == f"node 1: {nobody}"
    assert error([(0, 7), (1, 7)], [(2, 7), (3, 6)]).startswith("rank 3, on node 1: ")


def test_of_nodes_that_went_silent_together_none_is_blamed_alone():
    def error(*heartbeats):
        return conclude(
            final_statuses([NodeStatus(State.RUNNING, t) for t in heartbeats], 99)
        ).error

    assert error(50.4, 50.1) == "node 1: it went silent, as did node 0"
    assert error(50.0, 50.4, 50.9) == "node 0: it went silent, as did 2 other nodes"
    assert error(90, 50) == "node 1: it went silent"
