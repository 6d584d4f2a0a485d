"""From one or two folders of dumps to a run's evidence."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from rlqual.adapters.dumps import declaring
from rlqual.adapters.dumps.checkpoints import CheckpointFolder, read_checkpoint
from rlqual.adapters.dumps.finding import Found, find
from rlqual.adapters.dumps.joining import Joined, join
from rlqual.adapters.dumps.loading import Unreadable
from rlqual.adapters.dumps.options import GROUP_ESTIMATORS, DumpOptions
from rlqual.errors import InputError
from rlqual.evidence.checkpoints import CheckpointSummary
from rlqual.evidence.declaration import CRITIC, Declaration, DeclaredObjective, Estimator
from rlqual.evidence.records import Outcome, Plan, RunHeader
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, RunEvidence
from rlqual.gates.phrases import some

ARM = "dumps"


def read_dumps(root: Path, options: DumpOptions, progress: Callable[[str], None] = lambda _: None) -> RunEvidence:
    if options.resumed and options.resumed.resolve() == root.resolve():
        raise InputError(f"--resumed {options.resumed}: this is DIR itself. Name the restarted run's own folder.")
    roots = {"continuous": (root, options.resumed)} | ({"resume": (options.resumed, root)} if options.resumed else {})
    found = {phase: _find(own, options, other) for phase, (own, other) in roots.items() if own}
    joined = {phase: join(phase, own, options.samples_per_prompt) for phase, own in found.items()}
    for phase, own in found.items():
        joined[phase].phase.checkpoints = _read_checkpoints(own, list(found.values()), progress)

    first = joined["continuous"]
    arm = ArmEvidence(
        ARM,
        continuous=first.phase,
        split=PhaseEvidence("split", outcome=Outcome("skipped")),
        resume=joined["resume"].phase if "resume" in joined else PhaseEvidence("resume", outcome=Outcome("skipped")),
        damage=[problem for phase in found for problem in found[phase].damage + joined[phase].damage],
    )
    critic = any(file.critic for file in found["continuous"].train_files.values())
    singles = not options.estimator and _look_like_a_critic_s(first)
    grouped = options.estimator in (*GROUP_ESTIMATORS, "custom") or not (options.estimator or critic or singles)
    estimator = declaring.estimator_of(options)
    if not grouped:
        estimator = Estimator(CRITIC, None)
    elif options.estimator == "custom" or any(part.per_token_advantages for part in joined.values()):
        estimator = Estimator(None, None)
    given = {"estimator": declaring.declares_estimator(options), "deterministic": options.deterministic is not None}
    texts_only = found["continuous"].texts_only
    absent = _absent(first, grouped, singles, texts_only)
    if not options.resumed:
        absent["resume-recovery"] = declaring.ONE_RUN
    declared = Declaration(
        updates=max(1, len(first.phase.steps)),
        split_after=1,
        trainer="verl" if texts_only else "slime, Miles or vime",
        deterministic=options.deterministic is not False,
        objective=dataclasses.replace(_objective(first, options), baseline=estimator.baseline, std=estimator.std),
        notes=[note for phase in found for note in _notes(found[phase], joined[phase])],
        absent=absent,
        unsaved=_unsaved(arm, first, texts_only),
        resumed_at=options.resumed_at,
        logprob_tolerance=options.logprob_tolerance,
        whitened=estimator.whitened,
        estimator_flags=declaring.estimators_by_flags(),
        assumed=["updates", "objective.mask_truncated", *(key for key, known in given.items() if not known)],
    )
    arm.plan = Plan(declared=declared)
    return RunEvidence(RunHeader(root.name, [ARM], started=""), [arm])


def _find(root: Path, options: DumpOptions, apart: Path | None) -> Found:
    if not root.exists():
        raise InputError(f"{root}: no such folder. Name a run folder, or a folder of dumps.")
    found = find(root, options, apart)
    if found.empty:
        chosen = "" if options.rollouts is None else " of the chosen --rollouts"
        problem = f"{root}: not a run folder, as it has no run.json, and it holds no dump{chosen}."
        if found.evaluations:
            problem += f" Only evaluation dumps ({found.evaluations}) were found, and they are not judged."
        if found.ignored:
            problem += f" Not recognised: {some(found.ignored)}."
        raise InputError(
            f"{problem} Name a folder with slime, Miles or vime dumps (.pt), torch distributed checkpoints, or "
            "verl's rollout files (.jsonl)."
        )
    return found


def _read_checkpoints(found: Found, runs: list[Found], progress: Callable[[str], None]) -> list[CheckpointSummary]:
    checkpoints = []
    for folder in _worth_reading(found, runs):
        progress(f"reading the checkpoint {folder.path}")
        try:
            checkpoints.append(read_checkpoint(folder))
        except Unreadable as problem:
            found.damage.append(f"{folder.path}: {problem}")
        except OSError as error:
            found.damage.append(f"{error.filename}: it cannot be read ({error.strerror}). Check its permissions")
    if any(checkpoint.after_update is None for checkpoint in checkpoints):
        checkpoints.sort(key=lambda checkpoint: max(checkpoint.steps.values(), default=0))
    return checkpoints


def _worth_reading(found: Found, runs: list[Found]) -> list[CheckpointFolder]:
    """Each may hold hundreds of gigabytes: the last two, and the first and last that both runs have."""
    numbers = Counter(folder.after_update for folder in found.checkpoints)
    for number in (number for number, count in numbers.items() if count > 1 and number is not None):
        twins = some(folder.path for folder in found.checkpoints if folder.after_update == number)
        raise InputError(f"{twins}: these checkpoints are of the same step. Name one run's folder, and use --resumed.")
    ordered = sorted(found.checkpoints, key=lambda folder: folder.after_update or 0)
    if None in numbers:
        return ordered
    others = {folder.after_update for run in runs if run is not found for folder in run.checkpoints}
    shared = [folder for folder in ordered if folder.after_update in others]
    return [folder for folder in ordered if folder in (*ordered[-2:], *shared[:1], *shared[-1:])]


def _look_like_a_critic_s(joined: Joined) -> bool:
    """One response to each prompt, and no advantages that show a group's baseline at work."""
    groups = [group for batch in joined.phase.batches for group in batch.groups.values()]
    advantages = [
        segment.advantage for step in joined.phase.steps for segment in step.segments if segment.advantage is not None
    ]
    alone = joined.groups_known and bool(groups) and all(len(group) == 1 for group in groups)
    return alone and (not advantages or any(advantages))


def _objective(joined: Joined, options: DumpOptions) -> DeclaredObjective:
    """A batch that reached the loss without a reference's log-probabilities had no KL term."""
    rows = [segment for step in joined.phase.steps for segment in step.segments if segment.advantage is not None]
    no_reference = (
        rows and all(segment.ref_logprobs is None for segment in rows) and "ref_log_probs" not in joined.unjoined
    )
    kl_beta = 0.0 if options.kl_loss_coef is None and no_reference else options.kl_loss_coef
    objective = DeclaredObjective(name=None, kl_beta=kl_beta, entropy_coef=options.entropy_coef or 0.0)
    return dataclasses.replace(objective, kl_beta=None) if options.entropy_coef is None else objective


def _absent(joined: Joined, grouped: bool, singles: bool, texts_only: bool) -> dict[str, str]:
    absent = dict(declaring.ABSENT)
    if not grouped:
        absent["mixed-reward-groups"] = declaring.SINGLES if singles else declaring.NOT_GROUPED
    elif not joined.groups_known:
        absent["mixed-reward-groups"] = declaring.NO_VERL_GROUPS if texts_only else declaring.NO_GROUPS
    return absent


def _unsaved(arm: ArmEvidence, joined: Joined, texts_only: bool) -> dict[str, str]:
    unsaved = dict(declaring.VERL_UNSAVED if texts_only else declaring.SLIME_UNSAVED)
    if not joined.groups_known and not texts_only:
        unsaved["advantages"] = declaring.NO_GROUPS
    if any(checkpoint.of_role("second") for phase in arm.phases for checkpoint in phase.checkpoints):
        unsaved["probes"] = declaring.CHECKPOINTS_ONLY
    return unsaved


def _notes(found: Found, joined: Joined) -> list[str]:
    counts = {
        "rollouts": len(found.rollouts),
        "train dumps": len(found.train_files),
        "gradient norms": len(found.norms),
        f"checkpoints, of {len(found.checkpoints)}": len(joined.phase.checkpoints),
    }
    read = "; ".join(f"{what}: {count}" for what, count in counts.items() if count) or "nothing"
    notes = [f"Read from {found.root}: {read}. Rollouts and updates carry the files' own rollout numbers."]
    if joined.repeats:
        notes.append(f"{joined.repeats} samples are repeated across ranks, as parallel ranks do; each counts once.")
    first: dict[int, int] = {}
    for index, dump in sorted(found.rollouts.items()):
        earlier = first.setdefault(hash(tuple((s.tokens.tobytes(), s.text) for s in dump.samples)), index)
        if earlier != index:
            notes.append(f"Rollout {index} repeats rollout {earlier} sample for sample, as a replayed file would.")
            break
    if joined.unjoined:
        notes.append(
            f"Left out, as their context-parallel slices do not fit together: {some(sorted(joined.unjoined))}."
        )
    if found.evaluations:
        notes.append(f"Evaluation dumps are not judged ({found.evaluations} found).")
    if found.ignored:
        notes.append(f"Not recognised, and left out: {some(found.ignored)}.")
    return notes
