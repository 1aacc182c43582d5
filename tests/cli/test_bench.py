import pytest


@pytest.mark.slow
def test_bench_step_compares_each_phase_with_a_plain_loop(cli, tiny):
    tiny.write_text(tiny.read_text().partition("  - {ep: 1")[0])
    found = cli.json("bench", "step", "--provider", "local", "--schedule", tiny)
    assert [phase["size"] for phase in found["phases"]] == [16]
    for phase in found["phases"]:
        assert phase["images_per_second"] > 0 < phase["plain_images_per_second"]
        assert 0 < phase["overhead"] < 1


@pytest.mark.slow
def test_bench_network_covers_every_mode_and_recommends_flags_that_work(cli):
    found = cli.json("bench", "network", "--provider", "local", "--machines", 2)
    assert (
        len({(row["rings"], row["compress"], row["bytes"]) for row in found["allreduce"]})
        == 2 * 4 * 4
    )
    assert [(link["sender"], link["receiver"]) for link in found["links"]] == [(0, 1), (1, 0)]
    assert found["transport"] is None  # gloo
    cli("launch", "--dry-run", *found["recommended"])


def test_a_benchmark_on_aws_has_a_deadline(cli):
    assert cli.json("bench", "network", "--dry-run")["limit"]["seconds"] == 45 * 60


def test_rings_counts_shared_links_and_hops_off_nvlink(cli):
    four, sixteen = (cli.json("rings", "--machines", machines) for machines in (4, 16))
    assert [(each["links"], each["shared_links"]) for each in (four, sixteen)] == [(12, 4), (64, 0)]
    assert [len(hops) for hops in sixteen["hops_off_nvlink"]] == [1, 1, 1, 5]
    assert "3 ⇢ 4" in cli("rings").stdout
