import pytest
import torch

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_an_asset_trains_on_cuda_through_ray(tmp_path, instance):
    pytest.importorskip("ray")
    from rlqual.evidence import read_run
    from rlqual.workers import RayLauncher
    from tests.dagster_ui.support import REPLAYED, failures, folder_of, made, qualify, settings_in

    settings = settings_in(tmp_path, {"gpu.yaml": REPLAYED + "workers: {device: cuda}\n"}, launcher=RayLauncher)
    result = qualify(settings, instance, "gpu.yaml")

    assert "qualified" in made(result), failures(result)
    (arm,) = read_run(folder_of(result)).arms
    assert [worker.start.device[:4] for phase in arm.phases for worker in phase.workers] == ["cuda"] * 3
