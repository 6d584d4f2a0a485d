"""A check changes or deletes no file that was there before it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rlqual.errors import RlqualError
from rlqual.guard.commands import rewritten
from rlqual.guard.keeper import Keeper
from rlqual.guard.places import is_cache
from rlqual.guard.shims import write_shims
from tests.check.support import check_in, warm

PLAIN_LOOP = Path(__file__).parents[2] / "examples" / "plain_loop.py"


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"precious {name}")
    return contents(folder)


def contents(folder):
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in folder.rglob("*") if file.is_file()}


def test_a_loop_that_saves_early_qualifies_and_leaves_its_output_as_it_was(tmp_path):
    script = PLAIN_LOOP.read_text().replace('"checkpoint_every": 10', '"checkpoint_every": 1')
    saving = """
        from safetensors.torch import save_file
        save_file(model.state_dict(), "plain-loop/model.safetensors")
        torch.save(model.state_dict(), f"plain-loop/step-{done}.pt")
"""
    (tmp_path / "train.py").write_text(script + saving)
    before = fill(tmp_path / "plain-loop", "state.pt", "model.safetensors")
    assert check_in(tmp_path, warm()).verdict == "qualified"
    assert contents(tmp_path / "plain-loop") == before


def test_a_trainer_that_is_not_known_is_stopped_before_its_first_step(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\ntorch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()\nopen('stepped', 'w')\n"
    )
    checked = check_in(tmp_path, warm())
    assert (checked.verdict, "at its first step of SGD" in checked.broke_off) == ("inconclusive", True)
    assert not (tmp_path / "stepped").exists()


def test_whatever_python_and_the_wrapper_overwrite_or_delete_comes_back(tmp_path):
    (tmp_path / "launch.sh").write_text(
        f'OUT=out\nrm -rf "$OUT/old"\ncp launch.sh $OUT/copy\n{sys.executable} train.py 2>&1 | tee -a ${{OUT}}/log\n'
    )
    (tmp_path / "train.py").write_text(
        "import os, pathlib, shutil, subprocess\n"
        "os.chdir('out')\n"
        "open('written', 'w').write('new')\n"
        "open('appended', 'a').write('!')\n"
        "pathlib.Path('draft').write_text('new'); os.replace('draft', 'replaced')\n"
        "os.remove('removed'); os.truncate('cut', 1); shutil.rmtree('tree')\n"
        "os.rename('moved', '../away'); open('../away/inner', 'a').write('!')\n"
        "subprocess.run(['rm', '-r', 'called']); os.system('echo new > echoed')\n"
        "print(open('written').read(), open('appended').read(), sorted(os.listdir()))\n"
    )
    names = "old/a copy log written appended replaced removed cut tree/a/b moved/inner called/a echoed"
    before = fill(tmp_path / "out", *names.split())
    run = check_in(tmp_path, ["sh", "launch.sh"]).folder
    seen = "new precious appended! ['appended', 'copy', 'cut', 'echoed', 'log', 'replaced', 'written']"
    assert seen in (run / "evidence/script/continuous/workers.log").read_text()
    assert contents(tmp_path / "out") == before


def test_originals_survive_rotation_and_a_wrapper_that_computes_its_paths(tmp_path):
    (tmp_path / "launch.sh").write_text(
        'OUT="$(pwd)/$1"\nrm -rf "$OUT/old one"\ncd "$OUT"\nmv first first.bak\ncp -r from/. to\nln -sf to/a link\n'
        f"mkdir staged; touch staged/a; rm -r staged; {sys.executable} ../train.py\n"
    )
    (tmp_path / "train.py").write_text(
        "import os, shutil\n"
        "os.replace('last', 'best'); open('best', 'w').write('new')\n"
        "os.rename('log', 'log.1'); open('log.1', 'a').write('!')\n"
        "shutil.rmtree('latest'); os.symlink('step-9', 'latest')\n"
        "shutil.rmtree('pushed'); open('.cache/state', 'w').write('new')\n"
        "print(sorted(os.listdir()), open('to/a').read())\n"
    )
    names = "first/a from/a to/a link last best log latest/a step-9/a pushed/.git/HEAD pushed/uv.lock .cache/state"
    before = fill(tmp_path / "out", "old one/a", *names.split())
    run = check_in(tmp_path, ["sh", "launch.sh", "out"]).folder
    seen = "['.cache', 'best', 'first.bak', 'from', 'latest', 'link', 'log.1', 'step-9', 'to'] precious from/a"
    assert seen in (run / "evidence/script/continuous/workers.log").read_text()
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize(
    "line",
    [
        "sed -Ei s/precious/new/ out/a",
        "sed --in-place -e s/precious/new/ out/*/b",
        "rsync -aI --delete out/from/ out/to",
        "rsync -aI out/from/ out/to",
        "rsync -I --inplace out/a out/to/b",
        "rsync --remove-source-files out/a elsewhere",
    ],
)
def test_what_other_programs_rewrite_is_put_back(tmp_path, line):
    if not shutil.which(program := line.split()[0]):
        pytest.skip(f"needs {program}")
    before, run = fill(tmp_path / "out", "a", "from/b", "to/b", "to/c"), tmp_path / "run"
    path = write_shims(tmp_path / "bin", str(run), str(run))
    subprocess.run(["sh", "-c", line], cwd=tmp_path, env={"PATH": path}, check=True)
    assert contents(tmp_path / "out") != before
    Keeper(run, run).restore()
    assert contents(tmp_path / "out") == before


def test_rsync_sets_aside_no_neighbour_that_the_user_may_be_editing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill(tmp_path, "train.py", "data/a", "scratch/data/a")
    for source in ("scratch/data", "scratch/", "host:/shared/data"):
        assert [Path(file) for file in rewritten("rsync", ["-a", source, "."])] == [Path("data/a")]


def test_a_checkpoint_that_was_renamed_into_place_is_not_mixed_with_the_original(tmp_path):
    before, keeper = fill(out := tmp_path / "out", "last/shard-1"), Keeper(tmp_path / "run", tmp_path / "run")
    keeper.making(str(draft := out / "draft"))
    keeper.keep(str(draft / "whole"), in_place=True)
    keeper.saving_checkpoint(str(draft / "whole"))
    fill(draft, "whole")
    keeper.keep(str(out / "last"), in_place=False)
    shutil.rmtree(out / "last")
    keeper.moving(str(draft), str(out / "last"))
    draft.rename(out / "last")
    keeper.restore()
    assert contents(out) == before


def test_a_folder_that_is_a_link_outside_the_jobs_container_stays_one(tmp_path):
    fill(tmp_path / "out", "log")
    (keeper := Keeper(tmp_path / "run", tmp_path / "run")).keep(str(tmp_path / "out/log"), in_place=True, emptied=True)
    (tmp_path / "out").symlink_to((tmp_path / "out").rename(tmp_path / "disk"))
    keeper.restore()
    assert (tmp_path / "disk/log").read_text() == "precious log"


def test_a_job_may_not_remove_the_folder_in_which_the_originals_lie(tmp_path):
    with pytest.raises(RlqualError, match="and the run folder with it"):
        Keeper(tmp_path / "runs/a/aside", tmp_path / "runs/a").keep(str(tmp_path / "runs"), in_place=False)


def test_the_hubs_home_may_hold_the_users_files_too(monkeypatch):
    monkeypatch.setenv("HF_HOME", "/scratch/me/")
    assert [is_cache(f"/scratch/me/{name}") for name in ("datasets/a.arrow", "ckpt/state.pt")] == [True, False]


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a second file system")
def test_a_run_folder_on_another_file_system(tmp_path):
    before = fill(tmp_path, "written", "tree/inner")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as run:
        keeper = Keeper(Path(run), Path(run))
        keeper.keep(str(tmp_path / "written"), in_place=True)
        keeper.keep(str(tmp_path / "tree"), in_place=False)
        (tmp_path / "written").write_text("new")
        shutil.rmtree(tmp_path / "tree")
        keeper.restore()
    assert contents(tmp_path) == before


def test_two_checks_at_once_do_not_both_set_a_file_aside(tmp_path):
    before = fill(tmp_path / "out", "log")
    first, second = (Keeper(tmp_path / name, tmp_path / name) for name in ("first", "second"))
    first.keep(str(log := tmp_path / "out" / "log"), in_place=True, emptied=True)
    with pytest.raises(RlqualError, match="another check has set"):
        second.keep(str(log), in_place=True)
    first.restore()
    second.restore()
    assert contents(tmp_path / "out") == before
