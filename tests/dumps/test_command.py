import json

import pytest
from typer.testing import CliRunner

from rlqual.cli.app import app
from rlqual.errors import InputError
from tests.dumps.imitations import FLAT, train_states, write_fsdp, write_run


def command(*arguments):
    return CliRunner().invoke(app, ["audit", *map(str, arguments)], catch_exceptions=False)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_everything_at_once_changes_nothing(tmp_path):
    for name, first in (("a", 0), ("b", 2)):
        write_run(tmp_path / name / "details", range(first, 3))
        for rollout, state in list(enumerate(train_states()))[first:]:
            write_fsdp(tmp_path / name / "save", rollout, state)
    before = contents(tmp_path)
    result = command(tmp_path / "a", "--resumed", tmp_path / "b", "--entropy-coef", "0", "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["verdict"]) == (3, "inconclusive")
    assert sum(gate["status"] == "pass" for gate in document["gates"]) == 4
    assert sum("weaker_form_held" in gate["measured"] for gate in document["gates"]) == 4
    assert all(gate["cause"] for gate in document["gates"] if gate["status"] != "pass")
    assert contents(tmp_path) == before


def test_a_rejection_on_the_terminal_and_a_choice_of_rollouts(tmp_path):
    write_run(tmp_path, [0], rewards=FLAT)
    write_run(tmp_path, [1])
    assert command(tmp_path).exit_code == 3
    result = command(tmp_path, "--rollouts", "0")
    assert result.exit_code == 1
    assert "mixed-reward-groups" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "holds no dump"),
        (["--rollouts", "3-1"], "as in 0-9"),
        (["--advantage-estimator", "gpro"], "Did you mean"),
        (["--resumed-at", "2"], "--resumed DIR"),
    ],
)
def test_bad_input_names_the_fix(tmp_path, arguments, words):
    with pytest.raises(InputError, match=words):
        command(tmp_path, *arguments)
