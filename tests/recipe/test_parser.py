import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import UsageError
from imagenet18.recipe.catalog import load_schedule
from imagenet18.recipe.parser import parse_schedule
from imagenet18.recipe.schedule import resolve

CLEAN = """\
# café
trainer: {weight_decay: 0.0001}
phases:
  - {ep: 0, sz: 128, bs: 10, trndir: -sz/160, min_scale: 0.5}
  - {ep: [0, 4], lr: [0.0001, 2.0]}
  - {ep: 2, bs: 20, keep_dl: true}
"""
START = "{ep: 0, sz: 64, bs: 8}, {ep: [0, 4], lr: 1}"


def meaning(schedule):
    return schedule.data, schedule.lr_phases, schedule.trainer


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("  - ", "\t- ").encode(),
        CLEAN.replace(": ", ":\u00a0").encode(),
        CLEAN.replace("0.0001", "1e-4").encode(),
        CLEAN.replace("128", "'128'").replace("true", '"True"').encode(),
        CLEAN.replace("bs: 10", "bs: 010").replace("128", "128.0").encode(),
        CLEAN.replace("sz:", "SZ:").replace("keep_dl", "Keep-DL").encode(),
        ("---\n" + CLEAN + "...\n").encode(),
        json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
        repr(yaml.safe_load(CLEAN)).replace("[0, 4]", "(0,4)").encode(),
    ],
    ids=range(14),
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "s.yaml").write_bytes(saved)
    schedule = load_schedule(str(tmp_path / "s.yaml"))
    assert meaning(schedule) == meaning(parse_schedule(CLEAN, "clean"))
    assert (schedule.data[0].batch, schedule.lr_phases[0].first) == (10, 0.0001)


@pytest.mark.parametrize(
    ("phases", "expected"),
    [
        (START + ", {ep: 1, sz: 64, bs: 8, minscale: 1}", ["phase 3", "did you mean 'min_scale'"]),
        (START + ", {ep: 1, sz: 64, bs: 8, BS: 9}", ["phase 3", "'bs' is given twice"]),
        ("{'ep': 0, 'sz': 64, 'bs': 8, 'bs': 9}", ["phase 1", "'bs' is given twice"]),
        ("{ep: 1, sz: 64, bs: 8}, {ep: [0, 4], lr: 1}", ["no data at epoch 0"]),
        ("{ep: 0, sz: 64, bs: 8}, {ep: [1, 4], lr: 1}", ["no learning rate at epoch 0"]),
        (START + ", {ep: [1, 2], lr: [1, 2]}", ["phase 3", "gap until epoch 4", "{ep: 2, lr: 2}"]),
        (START + ", {ep: 4, lr: 0.1}", ["phase 3", "never fire", "[4, 5]"]),
        (START + ", {ep: 3, lr: 2}, {ep: 2, lr: 3}", ["phase 3", "never fire"]),
        (START + ", {ep: 4, sz: 64, bs: 8}", ["phase 3", "never fire"]),
        (START + ", {ep: 0, sz: 32, bs: 8}", ["phase 3", "already has a data phase"]),
        (START + ", {ep: [1, 2], sz: 32, bs: 8}", ["phase 3", "never fire", "ep: 1"]),
        (START + ", {ep: 1, sz: 32}", ["phase 3", "sz can never fire without bs"]),
        (START + ", {ep: 1, bs: 32}", ["phase 3", "no sz", "keep_dl"]),
        (START + ", {ep: 1, sz: 96, bs: 8, keep_dl: true}", ["phase 3", "would ignore sz: 96"]),
        (START + ", {ep: 1, lr: [1, 2]}", ["phase 3", "a ramp needs an end"]),
        (START + ", {ep: [2, 2], lr: [1, 2]}", ["phase 3", "holds no epoch"]),
        (START + ", {ep: 1, lr: -1}", ["phase 3", "lr cannot be '-1'"]),
        (START + ", {ep: 1, lr: nan}", ["phase 3", "lr cannot be 'nan'"]),
        (START + ", {ep: 1.5, lr: 1}", ["phase 3", "whole number"]),
        (START + ", {ep: [1, 10001], lr: 1}", ["phase 3", "10000"]),
        (START + ", {ep: 1, sz: 64, bs: 8, min_scale: 0}", ["phase 3", "above 0"]),
        (START + ", {ep: (1, 3), lr: 1}", ["phase 3", "square brackets"]),
        (START + ", {ep: 1, lr: 0,5}", ["phase 3", "decimal point"]),
        ("{ep: 0, bs: 8, keep_dl: true}, {ep: [0, 4], lr: 1}", ["phase 1", "no earlier loader"]),
        ("{'ep': 0, 'lr': __import__('os').getpid()}", ["line 1", "never evaluated"]),
    ],
)
def test_an_error_names_the_file_the_phase_and_the_fix(phases, expected):
    with pytest.raises(UsageError) as caught:
        parse_schedule(f"[{phases}]", "mine.yaml")
    assert caught.value.fix
    for part in ["mine.yaml", *expected]:
        assert part in str(caught.value)


def test_limits(tmp_path):
    bomb = "a0: &a0 [x, x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(60)
    )
    for text, expected in [
        ("#" * 1_000_001, "1 MB"),
        (bomb, "aliases expanded"),
        ("[" * 100_000, "nests deeper|nesting depth"),
        ("&a [*a]", "no complete anchor"),
    ]:
        (tmp_path / "s.yaml").write_text(text)
        with pytest.raises(UsageError, match=expected):
            load_schedule(str(tmp_path / "s.yaml"))


def test_a_data_phase_inherits_nothing_unless_it_keeps_the_loader():
    text = CLEAN + "  - {ep: 3, sz: 224, bs: 300}\n"
    _, kept, fresh = parse_schedule(text, "s").data
    assert (kept.size, kept.batch, kept.valdir, kept.min_scale) == (128, 20, "-sz/160", 0.5)
    assert (fresh.trndir, fresh.valdir, fresh.min_scale) == ("", "", 0.08)
    assert (kept.val_batch, fresh.val_batch) == (512, 300)


def test_merge_keys_are_not_repeats():
    text = "- &base {ep: 0, sz: 64, bs: 8}\n- {<<: *base, ep: 1, sz: 96}\n- {ep: [0, 2], lr: 1}"
    assert [(p.size, p.batch) for p in parse_schedule(text, "s").data] == [(64, 8), (96, 8)]


@pytest.mark.parametrize("value", ["true", "false"])
def test_epoch_step_makes_a_staircase_by_its_mere_presence(value):
    text = f"[{{ep: 0, sz: 64, bs: 8}}, {{ep: [0, 2], lr: [1, 3], epoch_step: {value}}}]"
    schedule = parse_schedule(text, "s")
    assert [epoch.lr(step, 9) for epoch in resolve(schedule, 1) for step in (1, 9)] == [1, 1, 2, 2]
    assert bool(schedule.warnings) == (value == "false")


@given(
    st.integers(0, len(CLEAN)), st.integers(0, 9), st.text("[]{},:-&*!'\"#\n 01e.<?|", max_size=4)
)
def test_a_damaged_schedule_is_refused_or_usable(at, removed, inserted):
    with suppress(UsageError):
        schedule = parse_schedule(CLEAN[:at] + inserted + CLEAN[at + removed :], "s")
        assert all(epoch.lr(1, 1) >= 0 for epoch in resolve(schedule, 1))
        assert parse_schedule(json.dumps(schedule.written), "s").lr_phases == schedule.lr_phases
