"""What each asset does: the command line's stages, on the run folder that belongs to the Dagster run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

import dagster as dg

from rlqual.errors import InputError, RlqualError
from rlqual.evidence.codec import write_record
from rlqual.evidence.layout import RunFolder
from rlqual.evidence.records import PHASES, Outcome
from rlqual.gates.result import Judgement
from rlqual.pipelines import stages
from rlqual.pipelines.attempts import saved_outcome, stop_if_disk_full
from rlqual.pipelines.folders import read_header
from rlqual.pipelines.interrupts import Interrupts
from rlqual.pipelines.qualify import Interrupted, conduct
from rlqual.pipelines.standing import ledger, metadata
from rlqual.pipelines.standing.fingerprints import Fingerprint, changed, digest
from rlqual.pipelines.standing.settings import Settings
from rlqual.pipelines.standing.subjects import CheckSubject, Subject
from rlqual.receipts import RECEIPT, Verification, signing_key, verify
from rlqual.recipe.schema import Recipe
from rlqual.redaction import redact, redact_command
from rlqual.reference.registry import BUILT_IN, Registry
from rlqual.report.phrases import line
from rlqual.workers import Launcher
from rlqual.workers.worker import explain

PACKET, SIGNED, QUALIFIED = (dg.AssetKey(["rlqual", name]) for name in ("packet", "receipt", "qualified"))
_TERMINATE = "a request to terminate the Dagster run"  # Dagster delivers it as SIGINT


@contextmanager
def explained() -> Iterator[None]:
    """Bad input fails the step with its message, and is not worth an automatic retry."""
    try:
        yield
    except RlqualError as error:
        raise dg.Failure(line(redact(str(error))), allow_retries=False) from None


@dataclass
class Steps:
    """One process's part in one Dagster run. Its phases share one launcher, so Ray starts once."""

    settings: Settings
    subjects: dict[str, Subject]
    _launcher: Launcher | None = None
    _open: ExitStack = field(default_factory=ExitStack)

    def begin(self, context: dg.AssetExecutionContext, overrides: Sequence[str]) -> RunFolder:
        """A new run folder; or, for a retry of a run that broke off, that run's."""
        run_id, partition = context.run.run_id, context.partition_key
        ledger.claim(context.instance, run_id, None)
        context.instance.add_run_tags(run_id, {ledger.FINGERPRINT_TAG: ""})  # a retry inherits its parent's tags
        _tag_overrides(context, overrides)
        signing_key(self.settings.key)
        fingerprint = self.subjects[partition].fingerprint(overrides)
        folder = ledger.folder_of(context.instance, context.run.parent_run_id)
        if folder and _can_go_on(context, folder, fingerprint):
            context.log.info(line(f"Going on with {folder.path}. Its finished phases stay."))
        else:
            out = ledger.new_folder(self.settings.runs, partition, run_id)
            folder = self.subjects[partition].prepare(out, overrides, lambda text: context.log.info(line(text)))
            write_record(folder.path / ledger.ORIGIN, ledger.Origin(partition, run_id, fingerprint, list(overrides)))
            if overrides:  # the name heads every report, and stands in the receipt
                header = read_header(folder)
                write_record(folder.header, replace(header, name=f"{header.name} with {_shown(overrides)}"))
        ledger.claim(context.instance, run_id, folder)
        context.instance.add_run_tags(run_id, {ledger.FINGERPRINT_TAG: digest(fingerprint)[:16]})
        return folder

    def folder(self, context: dg.AssetExecutionContext) -> RunFolder:
        """This run's; for assets materialized without `packet`, the one that `packet` made last."""
        instance, run_id = context.instance, context.run.run_id
        latest = ledger.latest_folders(instance, PACKET, context.partition_key)
        folder = ledger.folder_of(instance, run_id) or next(iter(latest), None)
        if folder is None or (origin := ledger.origin_of(folder)) is None:
            raise InputError(f"{context.partition_key} has no run folder. Materialize all assets, from `packet` on.")
        if folder.path in ledger.folders_in_use(instance, but_for=run_id):
            raise InputError(f"{folder.path}: another Dagster run is working there. Wait for it.")
        ledger.claim(instance, run_id, folder)
        _tag_overrides(context, origin.overrides)
        return folder

    def about(self, context: dg.AssetExecutionContext, folder: RunFolder) -> metadata.Metadata:
        """What every asset shows of its run."""
        origin, link = ledger.origin_of(folder), ledger.REPORT_PATH.format(run_id=context.run.run_id)
        return {
            **({"overrides": _shown(origin.overrides)} if origin and origin.overrides else {}),
            **({"open report": dg.MetadataValue.url(link)} if self.settings.report_links else {}),
            "run_dir": dg.MetadataValue.path(folder.path),
        }

    def run_phase(self, context: dg.AssetExecutionContext, folder: RunFolder, phase: str) -> list[str]:
        """Runs the phase in each arm that has not finished it, and returns what broke off."""
        arms = read_header(folder).arms
        self._require_unchanged(context, folder, phase, arms)
        broken = []
        try:
            with Interrupts(sigint=_TERMINATE):
                for arm in arms:
                    outcome = self._run_arm(context, folder, arm, phase)
                    stop_if_disk_full(outcome)
                    if outcome.status == "broken":
                        broken.append(line(f"Arm {arm}: {outcome.reason}"))
        except KeyboardInterrupt as interrupt:
            self.sign_off(folder, interrupt)
            raise dg.DagsterExecutionInterruptedError from None
        except Exception as error:
            self.sign_off(folder, error)
            raise RlqualError(f"The run stopped, and is signed as far as it got: {explain(error)}") from error
        return broken

    def audit(self, folder: RunFolder) -> Judgement:
        return stages.audit(folder, self._reference(folder))

    def _reference(self, folder: RunFolder) -> Registry:
        """The one that the partition's check file names. If that is gone, the gates say which file they lack."""
        origin = ledger.origin_of(folder)
        subject = self.subjects.get(origin.partition) if origin else None
        with suppress(InputError):
            return subject.reference() if isinstance(subject, CheckSubject) else BUILT_IN
        return BUILT_IN

    def sign(self, context: dg.AssetExecutionContext, folder: RunFolder) -> Judgement:
        judgement = self.audit(folder)
        stages.sign(folder, judgement, signing_key(self.settings.key))
        in_use = ledger.folders_in_use(context.instance, but_for=context.run.run_id)
        if judgement.broke_off:
            in_use.add(folder.path)  # its retry needs the checkpoint
        try:
            for path in ledger.prune_checkpoints(folder.path.parent, self.settings.keep_checkpoints, in_use):
                context.log.info(line(f"Deleted the checkpoints of {path}."))
        except OSError as error:
            context.log.warning(line(f"Old checkpoints could not be deleted: {error}"))
        return judgement

    def sign_off(self, folder: RunFolder, why: BaseException) -> None:
        """Ends a run that will not reach `receipt` as the command line does: judged and signed."""

        def stop(*phase: object) -> NoReturn:
            raise why

        with suppress(Interrupted):
            conduct(folder, stop, signing_key(self.settings.key), reference=self._reference(folder))

    def verify(self, folder: RunFolder) -> Verification:
        trusted = [Path(key) for key in self.settings.trusted_keys]
        return verify(folder.path, trusted or [signing_key(self.settings.key)])

    def changes_since(self, partition: str, origin: ledger.Origin, overrides: Sequence[str]) -> list[str]:
        return changed(origin.fingerprint, self.subjects[partition].fingerprint(overrides))

    def close(self, instance: dg.DagsterInstance, run_id: str) -> None:
        """A run that is terminated between two steps, or while it waits for the pool, is signed here."""
        self._open.close()
        run = instance.get_run_by_id(run_id)
        if not run or run.status is not dg.DagsterRunStatus.CANCELING:
            return
        if folder := ledger.folder_of(instance, run_id):
            unsigned = folder.header.exists() and not (folder.path / RECEIPT).exists()
            if unsigned and folder.path not in ledger.folders_in_use(instance, but_for=run_id):
                self.sign_off(folder, KeyboardInterrupt(_TERMINATE))
        if self._qualified_is_stale(instance, run.tags.get(ledger.PARTITION_TAG, "")):
            # After a cancelled run Dagster shows the last materialization as good. After a failed one it does not.
            instance.report_run_failed(run, "Terminated. The inputs have changed since they last qualified.")

    def _qualified_is_stale(self, instance: dg.DagsterInstance, partition: str) -> bool:
        if not (latest := ledger.latest_folders(instance, QUALIFIED, partition)):
            return False
        with suppress(RlqualError):
            if origin := ledger.origin_of(latest[0]):
                return bool(self.changes_since(partition, origin, overrides=()))
        return True

    def _run_arm(self, context: dg.AssetExecutionContext, folder: RunFolder, arm: str, phase: str) -> Outcome:
        def progress(text: str) -> None:
            context.log.info(line(f"{arm}: {text}"))

        outcome = self.subjects[context.partition_key].run_phase(folder, arm, phase, self._launch, progress)
        progress(": ".join(filter(None, [outcome.status, outcome.reason])))
        return outcome

    def _launch(self, recipe: Recipe) -> Launcher:
        self._launcher = self._launcher or self._open.enter_context(self.settings.launcher(recipe))
        return self._launcher

    def _require_unchanged(
        self, context: dg.AssetExecutionContext, folder: RunFolder, phase: str, arms: list[str]
    ) -> None:
        """Phases that ran on different inputs would be judged as one run."""
        origin = ledger.origin_of(folder)
        outcomes = [saved_outcome(folder, arm, phase) for arm in arms]
        if not origin or origin.dagster_run == context.run.run_id or all(o and o.status != "broken" for o in outcomes):
            return
        stale = [f"{part} changed" for part in self.changes_since(origin.partition, origin, origin.overrides)]
        if ledger.was_pruned(folder):
            stale.append("checkpoints pruned")
        if stale:
            raise InputError(f"{folder.path} cannot go on ({', '.join(stale)}). Re-execute all steps for a new run.")


def _can_go_on(context: dg.AssetExecutionContext, folder: RunFolder, fingerprint: Fingerprint) -> bool:
    origin = ledger.origin_of(folder)
    if origin is None or origin.fingerprint != fingerprint or ledger.was_pruned(folder):
        return False
    if folder.path in ledger.folders_in_use(context.instance, but_for=context.run.run_id):
        return False
    arms = read_header(folder).arms
    outcomes = [saved_outcome(folder, arm, phase) for arm in arms for phase in PHASES]
    reached_receipt = folder in ledger.latest_folders(context.instance, SIGNED, context.partition_key, limit=1000)
    return not reached_receipt or any(not o or o.status == "broken" for o in outcomes)


def _tag_overrides(context: dg.AssetExecutionContext, overrides: Sequence[str]) -> None:
    if overrides or ledger.OVERRIDES_TAG in context.run.tags:
        context.instance.add_run_tags(context.run.run_id, {ledger.OVERRIDES_TAG: _shown(overrides)})


def _shown(overrides: Sequence[str]) -> str:
    return line(", ".join(redact_command(overrides)), 160)
