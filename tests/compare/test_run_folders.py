import dataclasses
import hashlib

from rlqual.evidence import records
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import RunFolder, WorkerFolder
from rlqual.evidence.trajectories import Segment, Trajectory
from rlqual.recipe.schema import Arm, Objective
from tests.compare import logs


def write_run(path, arms):
    folder = RunFolder(path)
    recipe = {"name": "r", "arms": {name: dataclasses.asdict(arm) for name, arm in arms.items()}}
    write_record(folder.header, records.RunHeader("r", list(arms), "2026-01-05T10:00:00Z", recipe))
    for name in arms:
        write_record(folder.plan(name), records.Plan())
        worker = WorkerFolder.of(folder.phase(name, "continuous"), 0)
        for index, norm, reward in logs.CURVE:
            sample = Trajectory.of([1], [2, 3], reward=reward)
            write_record(worker.record("trajectories", index), [sample])
            write_record(worker.record("rollout", index), records.Rollout(index, index - 1, index - 1))
            write_record(worker.record("segments", index), [Segment(index, 0, sample.tokens, sample.sampled)])
            tensor = records.TensorStep("weight", 4, "float32", True, norm)
            write_record(worker.record("update", index), records.Update(index, [tensor]))
    return path


def test_each_arm_is_a_launch_with_its_recipe_and_its_steps(tmp_path):
    run = write_run(tmp_path / "run", {"grpo": Arm(), "rltt": Arm(objective=Objective(name="rltt"))})
    found = logs.report([run], intended=["objective.name"])
    assert (found["verdict"], found["differences"]) == ("controlled", ["objective.name"])
    assert [launch["id"] for launch in found["launches"]] == ["run#grpo", "run#rltt"]
    steps = found["launches"][1]["steps"]
    assert [(step["step"], step["metrics"]["grad_norm"], step["metrics"]["reward"]) for step in steps] == logs.CURVE


def test_a_run_is_compared_with_another_frameworks_by_meaning(tmp_path):
    found = logs.report([write_run(tmp_path / "run", {"a": Arm()}), logs.save(tmp_path, logs.verl())])
    assert found["differences"] == [
        "framework",
        "prompts_per_step",
        "response_tokens",
        "samples_per_update",
        "temperature",
    ]


def test_the_digest_covers_the_evidence(tmp_path):
    run = write_run(tmp_path / "run", {"a": Arm()})
    files = sorted(str(path.relative_to(run)) for path in run.rglob("*.*"))
    sums = "".join(f"{hashlib.sha256((run / name).read_bytes()).hexdigest()}  {name}\n" for name in files)
    assert logs.report([run])["logs"][0]["sha256"] == hashlib.sha256(sums.encode()).hexdigest()
