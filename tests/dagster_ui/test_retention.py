import shutil

from rlqual.evidence.layout import RunFolder
from rlqual.pipelines.standing.ledger import prune_checkpoints, was_pruned
from rlqual.receipts import verify
from tests.dagster_ui.support import FAULTY, RECIPE, folder_of, qualify, settings_in
from tests.support.runs import shared_key


def has_checkpoint(folder):
    return any((folder / "checkpoints").glob("grpo/*"))


def test_only_old_checkpoints_go_and_their_receipts_stay_valid(tmp_path, instance):
    settings = settings_in(tmp_path, {"mine.yaml": RECIPE}, keep_checkpoints=2)
    real = folder_of(qualify(settings, instance, "mine.yaml"))
    busy, old, by_hand = (shutil.copytree(real, real.with_name(f"2000-{index}")) for index in range(3))
    (by_hand / "dagster.json").unlink()
    elsewhere = shutil.copytree(real, tmp_path / "elsewhere")
    real.with_name("2000-link").symlink_to(elsewhere)

    assert prune_checkpoints(real.parent, keep=1, in_use={busy}) == [old]
    assert [has_checkpoint(run) for run in (real, busy, old, by_hand, elsewhere)] == [True, True, False, True, True]
    assert was_pruned(RunFolder(old))
    assert verify(old, [shared_key().public_path]).accepted

    (settings.recipes / "mine.yaml").write_text(FAULTY)
    qualify(settings, instance, "mine.yaml")
    assert (has_checkpoint(real), has_checkpoint(busy)) == (True, False)
