"""The frame of the command line, which every command gets."""

import pytest

from prebatch import cli


def parsed(*words):
    seen = []

    def add_commands(commands):
        for name in ("plain", "job"):
            command = commands.add_parser(name)
            command.add_argument("folder")
            command.add_argument("--output", default="out")
            command.add_argument("--input", action="append")
            command.add_mutually_exclusive_group().add_argument("--step", type=int, action="store")
            command.set_defaults(run=seen.append)
        cli.take_beam_flags(command)

    assert cli.main(words, add_commands) == 0
    return seen[0]


@pytest.mark.parametrize(
    ("words", "flag"),
    [
        (["job", "x", "--output", "a", "--output=b"], "--output"),
        (["job", "x", "--output", "out", "--out", "b"], "--output"),
        (["plain", "x", "--step", "0", "--step", "1"], "--step"),
        (["inspect", "x", "--html", "a", "--html", "b"], "--html"),
    ],
)
def test_a_second_value_is_refused(words, flag, capsys):
    with pytest.raises(SystemExit) as stopped:
        parsed(*words)
    assert stopped.value.code == 2
    assert f"{flag} was given twice" in capsys.readouterr().err


def test_repeats_that_lose_nothing_are_taken():
    arguments = parsed("plain", "x", "--input", "a", "--output", "c", "--input", "b", "--output", "c")
    assert (arguments.input, arguments.output) == (["a", "b"], "c")


def test_flags_after_two_dashes_reach_the_commands_that_take_them(capsys):
    assert parsed("job", "x", "--", "--runner=a", "--output", "b").beam_flags == ["--runner=a", "--output", "b"]
    assert parsed("job", "x").beam_flags == []
    assert parsed("plain", "--", "-x").folder == "-x"
    with pytest.raises(SystemExit):
        parsed("plain", "x", "--", "--runner=a")
    assert "--runner=a" in capsys.readouterr().err
