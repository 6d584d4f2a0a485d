from tests.dagster_ui.support import RECIPE, failures, qualify, settings_in
from tests.dagster_ui.test_automation import Sensor

REWARD = """\
import json, os, pathlib

def score(solution_str):
    scale = json.loads(pathlib.Path(__file__).with_name("scale.json").read_text())["scale"]
    return solution_str.count("e") * scale * int(os.environ.get("REWARD_SIGN", 1))
"""


def test_the_sensor_follows_what_the_last_run_read(tmp_path, instance, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    recipe = RECIPE.replace("letter-share", "reward.py:score")
    settings = settings_in(tmp_path, {"mine.yaml": recipe, "reward.py": REWARD, "scale.json": '{"scale": 1}'})
    sensor, changed = Sensor(settings, instance), {"mine.yaml": "what the job reads changed"}
    assert sensor.tick() == {"mine.yaml": "new"}
    for scale in (2, 3):
        result = qualify(settings, instance, "mine.yaml")
        assert result.success, failures(result)
        (settings.recipes / "notes.txt").write_text(str(scale))
        assert sensor.tick() == {}
        (settings.recipes / "scale.json").write_text(f'{{"scale": {scale}}}')
        assert (sensor.tick(), sensor.tick()) == (changed, {})
    monkeypatch.setenv("REWARD_SIGN", "-1")
    assert sensor.tick() == changed
