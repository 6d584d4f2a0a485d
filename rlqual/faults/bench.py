"""Runs entries through the stages of a qualification. No run keeps a receipt, as its trainer may be a broken one."""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from rlqual.errors import InputError
from rlqual.evidence import read_run
from rlqual.evidence.records import PHASES, Waivers
from rlqual.evidence.views import ArmEvidence
from rlqual.faults.catalogue import SAVED_ADAPTER, Entry
from rlqual.faults.trials import Run, Trial
from rlqual.gates.judgement import judge
from rlqual.models.folders import TINY_MODELS
from rlqual.pipelines import folders, stages
from rlqual.pipelines.check import Check, check
from rlqual.pipelines.plans import model_folder
from rlqual.pipelines.script_pins import ARM
from rlqual.receipts import RECEIPT, SUMS, generate_keys
from rlqual.recipe.loading import load_recipe
from rlqual.recipe.schema import Recipe
from rlqual.workers import Launcher


class Bench:
    """Writes a run folder under `out` for each fault or job, and under `out/twins` for each healthy twin."""

    def __init__(
        self, out: Path, launcher: Launcher, model: str = "tiny", progress: stages.Progress = stages.silent
    ) -> None:
        self._out = out
        self._launcher = launcher
        self._model = model
        self._progress = progress
        self._healthy: dict[str, Run] = {}

    def trial(self, entry: Entry) -> Trial:
        if entry.job:
            twin = self._check(entry, self._out / "twins" / entry.id, "--healthy") if entry.is_fault else None
            return Trial(entry, self._check(entry, self._out / entry.id), twin)
        if entry.parts is None:
            return Trial(entry, self._twin(entry))
        twin = self._twin(entry) if entry.is_fault else None
        return Trial(entry, self._run(entry, self._out / entry.id, entry.parts), twin)

    def _load(self, overrides: dict[str, Any]) -> Recipe:
        gentler = {} if self._model in TINY_MODELS else {"optimizer.lr": 1e-5}  # tiny's rate wrecks a trained model
        keys = {"arms": {}, "model.name": self._model, "workers.device": "cpu"} | gentler | overrides
        try:
            return load_recipe(
                "tiny", [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in keys.items()]
            )
        except InputError as error:
            raise InputError(str(error).replace("--set model.name", "--model")) from None

    def _twin(self, entry: Entry) -> Run:
        if entry.recipe not in self._healthy:
            self._healthy[entry.recipe] = self._run(entry, self._out / "twins" / entry.recipe, None)
        return self._healthy[entry.recipe]

    def _run(self, entry: Entry, out: Path, parts: str | None) -> Run:
        self._progress(entry.id if parts or not entry.is_fault else f"{entry.id}: its healthy twin")
        adapters = {key: self._adapter() for key, value in entry.overrides.items() if value == SAVED_ADAPTER}
        recipe = self._load(entry.overrides | adapters)
        (arm,) = recipe.arms
        folder = stages.prepare(recipe, out)
        try:
            for phase in PHASES:
                stages.run_phase(folder, arm, phase, self._launcher, parts=parts)
        finally:
            folders.release_reserve(folder)
            shutil.rmtree(folder.checkpoints(arm), ignore_errors=True)
        folders.mark_finished(folder)
        evidence = read_run(folder.path)
        return Run(folder.path, judge(evidence), _products(evidence.arms[0]))

    def _python(self, script: Path) -> list[str]:
        return [sys.executable, str(script)]

    def _check(self, entry: Entry, out: Path, *flags: str) -> Run:
        self._progress(f"{entry.id}: its healthy twin" if flags else entry.id)
        wanted = Check([*self._python(entry.script), entry.id, *flags], waivers=Waivers(quick=not entry.restart))
        out = out.absolute()
        with tempfile.TemporaryDirectory() as keys, tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
            folder, judgement = check(wanted, out, key=generate_keys(Path(keys)))
        shutil.rmtree(folder.checkpoints(ARM), ignore_errors=True)
        for name in (RECEIPT, SUMS):
            (folder.path / name).unlink()
        return Run(folder.path, judgement, {}, wanted.waivers.quick)

    def _adapter(self) -> str:
        from rlqual.trainer.policy import load_policy

        folder = self._out.absolute() / "adapter"
        if not folder.exists():
            (arm,) = self._load({"model.lora": {}}).arms.values()
            adapted: Any = load_policy(arm, model_folder(arm))
            adapted.save_pretrained(folder, save_embedding_layers=False)
        return str(folder)


def _products(arm: ArmEvidence) -> dict[str, Any]:
    products: dict[str, Any] = {}
    for phase in (arm.continuous, arm.resume):
        for first in phase.workers[:1]:
            products[phase.name] = first.done and first.done.state and first.done.state.weights
            if first.export is not None:
                products["export"] = first.export.reloaded
    return products
