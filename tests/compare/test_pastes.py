"""Commands as people paste them into a log or a bug report."""

import pytest

from rlqual.launchlogs import Origin
from tests.compare.logs import only_launch, values

RUN = "python3 -m verl.trainer.main_ppo"
SIZE, SAMPLES = "data.train_batch_size=16", "actor_rollout_ref.rollout.n=8"


@pytest.mark.parametrize(
    "text",
    [
        f"(base) me@box:~$ CUDA_VISIBLE_DEVICES=0 {RUN} {SIZE} {SAMPLES}",
        f"{RUN} \\ {SIZE} \\ {SAMPLES}",
        f"$ {RUN} \\\n> {SIZE} \\\n>   {SAMPLES} \\\n> out.log",
        f"I ran `{RUN} {SIZE} {SAMPLES}`",
        f"```{RUN} {SIZE} {SAMPLES}```",
        f"{RUN} {SIZE} {SAMPLES}; echo data.seed=1",
        f"{RUN} \\\n  {SIZE} \\ # per step\n  {SAMPLES}",
        f"torchrun --nnodes=1 \\\n     -m verl.trainer.main_ppo \\\n    {SIZE} \\\n    {SAMPLES}",
        f"python3 \\\n-m verl.trainer.main_ppo {SIZE} {SAMPLES}",
        f"./scripts/train.sh {SIZE} {SAMPLES}",
        f'bash train.sh "{SIZE} {SAMPLES}"',
        f"0: + {RUN} {SIZE} {SAMPLES}",
        f'A=(\n    {SIZE}  # (per step)\n\n    # data.seed=1\n)\nB=({SAMPLES})\n{RUN} \\\n "${{A[@]}}" ${{B[@]}} "$@"',
        f'A=(data.seed=1)\nA=({SIZE})\nA+=("{SAMPLES}")\n{RUN} "${{A[@]}}"',
    ],
)
def test_every_form_of_one_command_declares_the_same(tmp_path, text):
    launch = only_launch(tmp_path, text.split("\n"))
    assert (launch.framework, launch.source) == ("verl", "command")
    assert values(launch) == {"data.train_batch_size": 16, "actor_rollout_ref.rollout.n": 8}
    assert all(f"{key}=" in text.split("\n")[setting.line - 1] for key, setting in launch.config.items())


def test_a_quoted_value_given_straight_to_the_trainer_stays_whole(tmp_path):
    assert values(only_launch(tmp_path, [f"{RUN} 'data.prompt=let a.b=1'"])) == {"data.prompt": "let a.b=1"}


def test_a_script_of_flags_in_arrays(tmp_path):
    script = ["ROLLOUT=(", "   --rollout-batch-size 32", "   --shuffle", "   --load $(pwd)", ")", "RATE=(--lr 1e-6)"]
    launch = only_launch(tmp_path, [*script, "ray job submit -- python3 train.py ${ROLLOUT[@]} ${RATE[@]}"])
    assert values(launch) == {"rollout_batch_size": 32, "shuffle": True, "load": "$(pwd)", "lr": 1e-6}
    assert launch.config["load"].origin is Origin.UNKNOWN


@pytest.mark.parametrize(
    "script",
    [
        ["A=(data.seed=1)", "if test -n $X; then", "    A=(data.seed=2)", "fi"],
        ["A=(data.seed=1)", "test -n $X && A+=(data.seed=2)", "A+=(data.shuffle=True)"],
        ["A=(", "    data.seed=1"],
    ],
)
def test_an_array_that_the_paste_does_not_settle_declares_nothing(tmp_path, script):
    launch = only_launch(tmp_path, [*script, f'{RUN} {SIZE} "${{A[@]}}"'])
    assert values(launch) == {"data.train_batch_size": 16}
    assert "arguments that the log does not show" in launch.notes[0]


def test_flags_after_accelerate(tmp_path):
    launch = only_launch(tmp_path, ["accelerate launch --num_processes 2 grpo.py --num_generations 8"])
    assert (launch.framework, values(launch)) == ("trl", {"num_generations": 8})
