from tests.compare import logs
from tests.compare.logs import forwarded, only_launch


def printed(*steps, kind="step", places=("log_utils.py:542", "model.py:854")):
    records = [
        f"[2026-01-05 10:02:00.123 actor] {place} - {kind} {n}: {{'train/grad_norm': 0.{n}, 'train/kl': nan}}"
        for n in steps
        for place in places
    ]
    return forwarded("MegatronTrainRayActor", 300, "\n".join(records))


def numbers(folder, lines):
    return [step.number for step in only_launch(folder, logs.slime(curve=[]) + lines).steps]


def test_a_step_printed_from_two_places_is_one(tmp_path):
    assert numbers(tmp_path, printed(0, 1, 2)) == [0, 1, 2]


def test_a_restart_still_repeats_its_steps(tmp_path):
    assert numbers(tmp_path, printed(0, 1, 1, 2)) == [0, 1, 1, 2]


def test_the_critics_steps_are_left_out_with_a_note(tmp_path):
    launch = only_launch(tmp_path, logs.slime(curve=[]) + printed(0, 1, 2, kind="critic-step") + printed(0, 1))
    assert [step.number for step in launch.steps] == [0, 1]
    assert launch.notes == ["the critic's steps (`critic-step N`) are left out"]
