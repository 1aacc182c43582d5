import pytest


def test_flags_win_over_the_folder_which_wins_over_the_user(cli):
    (cli.folder / "config").mkdir()
    (cli.folder / "config/imagenet18.yaml").write_text("name: user\nmachines: 8\nrings: none\n")
    (cli.folder / "imagenet18.yaml").write_bytes(
        b"\xef\xbb\xbfMachines: '4'\r\nname: here\r\ngpus-per-machine: 2\r\nno_early_stop: yes\r\n"
    )
    plan = cli.json("launch", "--dry-run", "--name", "flag")
    assert (plan["run"], plan["gpus_per_machine"]) == ("flag-4", 2)
    assert "NCCL_RINGS" not in plan["nodes"][0]["env"]
    assert "--no-early-stop" in plan["nodes"][0]["argv"]
    undone = cli.json("launch", "--dry-run", "--early-stop")
    assert "--no-early-stop" not in undone["nodes"][0]["argv"]


def test_a_section_serves_one_command(cli):
    (cli.folder / "imagenet18.yaml").write_text("machines: 2\nlaunch: {machines: 4}\n")
    assert cli.json("launch", "--dry-run")["machines"] == 4
    assert len(cli.json("rings")["rings"][0]) == 16


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("machnes: 4", "did you mean 'machines'"),
        ("machines: many", "machines cannot be 'many'"),
        ("machines: 4\nmachines: 8", "given twice"),
        ("- machines", "not a list of options"),
        ("machines: [", "not valid YAML"),
    ],
)
def test_a_bad_config_is_named(cli, text, expected):
    (cli.folder / "imagenet18.yaml").write_text(text)
    message = cli.error("launch", "--dry-run")
    assert "imagenet18.yaml" in message
    assert expected in message


def test_a_bad_config_does_not_stand_in_the_way_of_stop(cli):
    (cli.folder / "imagenet18.yaml").write_text("machnes: 4")
    assert "there are no runs" in cli.error("stop")


def test_a_traceback_needs_debug(cli):
    assert "Traceback" in cli.error("schedule", "check", "nothing", "--debug")


def test_an_empty_file_gives_no_warning(cli):
    (cli.folder / "imagenet18.yaml").touch()
    assert cli("ls").stderr == ""
