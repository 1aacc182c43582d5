import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import UsageError
from imagenet18.recipe.settings import TrainConfig, combine, parse_flags, to_flags

TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]))


@given(
    st.builds(
        TrainConfig,
        precision=st.sampled_from([None, "fp16", "bf16"]),
        weight_decay=st.floats(0, 1),
        no_bn_wd=st.booleans(),
        logdir=TEXT.filter(lambda text: text != "--"),
    )
)
def test_flags_read_back_as_the_settings_they_came_from(settings):
    flags, words = parse_flags(to_flags(settings))
    assert (TrainConfig(**flags), words) == (settings, [])


def test_the_original_command_line_is_understood():
    argv = "~/data --fp16 --logdir x --distributed --init-bn0 --wd 1e-3 -j 4 --local_rank=3"
    assert parse_flags(argv.split()) == (
        {"precision": "fp16", "logdir": "x", "init_bn0": True, "weight_decay": 0.001, "workers": 4},
        ["~/data"],
    )


def test_flags_override_the_schedule_and_a_cpu_ignores_its_precision():
    tuned = {"precision": "bf16", "init_bn0": True, "no_bn_wd": True}
    flags, _ = parse_flags(["--no-init-bn0", "--bn-wd"])
    assert combine(tuned, flags, on_gpu=True) == TrainConfig(precision="bf16")
    assert combine(tuned, {}, on_gpu=False).precision == "fp32"
    assert combine(tuned, {"precision": "fp16"}, on_gpu=False).precision == "fp16"
    assert combine({}, {}, on_gpu=True).precision == "fp16"


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        ("--init-bn", "did you mean '--init-bn0'"),
        ("--arch vgg", "such as vgg1"),
        ("--momentum 2", "from 0 to"),
        ("--seed", "expected one argument"),
        ("--loss-scale 8 --precision bf16", "does nothing in bf16"),
        ("-e", "--resume"),
    ],
)
def test_bad_flags(argv, expected):
    with pytest.raises(UsageError, match=expected):
        combine({}, parse_flags(argv.split())[0], on_gpu=True)
