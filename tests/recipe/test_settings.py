import pytest
from hypothesis import given
from hypothesis import strategies as st

from imagenet18.errors import UsageError
from imagenet18.recipe.flags import parse_flags, to_flags
from imagenet18.recipe.settings import TrainConfig, combine, override_notes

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
        ("--arch timm:a/b", "or timm:NAME"),
        ("--optimizer adam", "one of adamw, kfac, lars, muon, rmsprop, sgd"),
        ("--ema 1", "from 0 to"),
        ("--arch convnext_tiny --init-bn0", "for ResNets, not for convnext_tiny"),
        ("--arch timm:resnet18 --blurpool", "--blurpool cannot be used"),
        ("--optimizer adamw --nesterov", "adamw has no Nesterov"),
        ("--kfac-kl-clip 0", "for --optimizer kfac, not for sgd"),
        ("--optimizer kfac --kfac-damping 1e-60", "from 1e-08"),
        ("--optimizer kfac --kfac-every 19 --compile", "--compile cannot be used.* under 20"),
        ("--overlap-step", "on a V100 or a T4 --precision fp32"),
        ("--overlap-step", "loss scale that --precision fp16 needs.* a later one overflows"),
        ("--overlap-step --precision bf16 --compress fp16-residual", "add --compress bf16"),
        ("--overlap-step --precision bf16 --clip-grad 1", "the norm of the whole gradient"),
        ("--overlap-step --precision bf16 --optimizer kfac", "at a time, and kfac cannot"),
        ("--reduce sum", "one of mean, adasum"),
        ("--reduce adasum --striped", "uses no ring"),
        ("--reduce adasum --compress fp16-residual", "use --compress fp16"),
        ("--sharpness", "add --evaluate"),
        ("-e --resume a.pt --sharpness-images 8", "--sharpness-images does nothing alone"),
    ],
)
def test_bad_flags(argv, expected):
    with pytest.raises(UsageError, match=expected):
        combine({}, parse_flags(argv.split())[0], on_gpu=True)


def test_a_schedules_setting_gives_way_to_another_model_with_a_note():
    tuned, flags = {"init_bn0": True, "nesterov": True}, {"arch": "vgg11", "optimizer": "adamw"}
    assert combine(tuned, flags, on_gpu=False) == TrainConfig(precision="fp32", **flags)
    first, second, third = override_notes(tuned, flags)
    assert ("init_bn0" in first, "nesterov" in second, "tuned for sgd" in third) == (True,) * 3
    with pytest.raises(UsageError, match="the schedule's init_bn0 cannot be used"):
        combine(tuned | flags, {}, on_gpu=False)


def test_auto_precision_is_fp16_on_a_gpu_and_left_to_the_ranks_on_a_cpu():
    found = [combine({"precision": "auto"}, {}, on_gpu=gpu).precision for gpu in (True, False)]
    assert found == ["fp16", "auto"]
