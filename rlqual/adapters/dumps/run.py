"""One or two folders of dumps as a run's evidence, with what would measure each gate that they leave open."""

from collections import Counter
from collections.abc import Callable
from itertools import product
from pathlib import Path

from rlqual.adapters.dumps.archive import Unreadable
from rlqual.adapters.dumps.checkpoints import CheckpointFolder, read_checkpoint
from rlqual.adapters.dumps.folder import Found, find
from rlqual.adapters.dumps.options import GROUP_ESTIMATORS, DumpOptions
from rlqual.adapters.dumps.phase import Joined, join
from rlqual.errors import InputError
from rlqual.evidence.checkpoints import CheckpointSummary
from rlqual.evidence.declaration import CRITIC, Declaration, DeclaredObjective, Estimator
from rlqual.evidence.records import Outcome, Plan, RunHeader
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, RunEvidence
from rlqual.gates.phrases import some

ARM = "dumps"
_CHECK = "`rlqual check` measures it, on a verl job, a TRL script or a loop that calls rlqual.recorder"
_TRAIN = "launch with --save-debug-train-data PATH, or --dump-details DIR"
_BOTH = "launch with --dump-details DIR, or --save-debug-rollout-data and --save-debug-train-data"

_NO_DUMP_SHOWS = {
    "input-audit": "dumps hold no hash of the weights, the source or the data",
    "heldout-equality": "dumps hold no greedy decodes of known held-out prompts, and no reloaded export",
    "data-ledger": "dumps do not hold the data set's rows or its declared order",
    "reward-replay": "dumps do not hold the reward function",
    "sampler-weights": "dumps hold at most the sampler's version counter, which does not show its weights",
    "gradient-replay": "dumps hold at most a gradient's norm, and no model to compute it again",
    "update-replay": "dumps hold no gradient to replay the optimizer's step with",
    "convergence": "dumps hold no paired held-out rewards from before and after training",
}
ABSENT = {gate: f"{reason}; no flag records it. {_CHECK}" for gate, reason in _NO_DUMP_SHOWS.items()} | {
    "effective-config": f"dumps hold no settings; `rlqual compare` reads them from the launch log, and {_CHECK}",
}
ONE_RUN = "there is one run. Restart a second one from a checkpoint, and pass its files as --resumed DIR"

# By the evidence that a check may lack.
SLIME_UNSAVED = {
    "rollouts": "no rollout was saved; launch with --save-debug-rollout-data PATH, or --dump-details DIR",
    "rows": f"no trained batch was saved; {_TRAIN}",
    "draws": f"a trained batch lacks its rollout; {_BOTH}",
    "rewards": "the trained batch may hold other rewards than those that were normalised; save the rollouts too",
    "advantages": f"a rollout's advantages were not saved, and its rewards only imply them; {_TRAIN}",
    "estimator": "there is no reference for advantages from a critic or a hook, or for those that vary by token",
    "hook": "A custom reward hook would. If the run had none, --advantage-estimator grpo makes this a failure",
    "stop tokens": "the files hold no stop tokens, to show where responses end",
    "logprobs": "no kept token has both `rollout_log_probs` and `log_probs`; launch with "
    "--save-debug-train-data PATH and without --use-rollout-logprobs",
    "replay": "without a plain forward pass, an error that sampler and trainer share is unseen",
    "noise": "If you know this stack's usual gap, give it as --logprob-tolerance",
    "gradients": "no gradient norm was saved. Launch with --ci-save-grad-norm "
    "'DIR/grad-{role}-{rollout_id}-{step_id}.pt', and in Miles --ci-test",
    "signal": "the gradient is finite, but a KL or entropy term alone could have made it, as no update with a norm is "
    "known to have an advantage on a kept token; save the trained batches too",
    "slopes": "the gradient is finite, but a norm cannot tell the reward's gradient from a KL or entropy term's. If "
    "the run had neither, say so with --kl-loss-coef 0 --entropy-coef 0",
    "probes": "no checkpoint with Adam's state was found. Launch with --save DIR --save-interval 1 and "
    "without --no-save-optim, and put two checkpoints under the audited folder",
}
_TEXTS_ONLY = f"with trainer.rollout_data_dir, verl saves texts and scores alone, and no flag adds more. {_CHECK}"
VERL_UNSAVED = dict.fromkeys(SLIME_UNSAVED, _TEXTS_ONLY) | {
    "gradients": "no gradient norm was saved. verl only logs it, as actor/grad_norm, which `rlqual compare` reads",
    "probes": f"no torch distributed checkpoint with Adam's state was found. {_CHECK}",
}
CHECKPOINTS_ONLY = "checkpoints do not show that it is the reward's gradient which changes moments and weights"

NO_GROUPS = (
    "the trained batches do not show their groups and raw rewards; pass --n-samples-per-prompt N, or launch with "
    "--save-debug-rollout-data PATH"
)
NO_VERL_GROUPS = "a batch has no `uid` and only one prompt text, so it hides its groups; pass --n-samples-per-prompt N"
NOT_GROUPED = "the advantages are not known to be relative to a group, so groups need not be mixed"
SINGLES = "each prompt has one response, as under a critic; if the run uses GRPO, pass --advantage-estimator grpo"

_FLAGS = ("--disable-rewards-normalization", "--disable-grpo-std-normalization", "--normalize-advantages")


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
    estimator = estimator_of(options)
    declares_estimator = options.estimator is not None or estimator != Estimator()
    if not grouped:
        estimator = Estimator(CRITIC, None)
    elif options.estimator == "custom" or any(part.per_token_advantages for part in joined.values()):
        estimator = Estimator(None, None)
    given = {"estimator": declares_estimator, "deterministic": options.deterministic is not None}
    texts_only = found["continuous"].texts_only
    absent = dict(ABSENT)
    if not grouped:
        absent["mixed-reward-groups"] = SINGLES if singles else NOT_GROUPED
    elif not first.groups_known:
        absent["mixed-reward-groups"] = NO_VERL_GROUPS if texts_only else NO_GROUPS
    if not options.resumed:
        absent["resume-recovery"] = ONE_RUN
    declared = Declaration(
        updates=max(1, len(first.phase.steps)),
        split_after=1,
        trainer="verl" if texts_only else "slime, Miles or vime",
        deterministic=options.deterministic is not False,
        objective=_objective(first, options, estimator),
        notes=[note for phase in found for note in _notes(found[phase], joined[phase])],
        absent=absent,
        unsaved=_unsaved(arm, first, texts_only),
        resumed_at=options.resumed_at,
        logprob_tolerance=options.logprob_tolerance,
        whitened=estimator.whitened,
        estimator_flags=estimators_by_flags(),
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
    advantages = [segment.advantage for segment in joined.with_advantages]
    alone = joined.groups_known and bool(groups) and all(len(group) == 1 for group in groups)
    return alone and (not advantages or any(advantages))


def _objective(joined: Joined, options: DumpOptions, estimator: Estimator) -> DeclaredObjective:
    """A batch that reached the loss without a reference's log-probabilities had no KL term."""
    rows = joined.with_advantages
    no_reference = rows and all(row.ref_logprobs is None for row in rows) and "ref_log_probs" not in joined.unjoined
    kl_beta = 0.0 if options.kl_loss_coef is None and no_reference else options.kl_loss_coef
    return DeclaredObjective(
        name=None,
        baseline=estimator.baseline,
        std=estimator.std,
        kl_beta=None if options.entropy_coef is None else kl_beta,
        entropy_coef=options.entropy_coef or 0.0,
    )


def _unsaved(arm: ArmEvidence, joined: Joined, texts_only: bool) -> dict[str, str]:
    unsaved = dict(VERL_UNSAVED if texts_only else SLIME_UNSAVED)
    if not joined.groups_known and not texts_only:
        unsaved["advantages"] = NO_GROUPS
    if any(checkpoint.of_role("second") for phase in arm.phases for checkpoint in phase.checkpoints):
        unsaved["probes"] = CHECKPOINTS_ONLY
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


def estimator_of(options: DumpOptions) -> Estimator:
    baseline_only = options.estimator == "reinforce_plus_plus_baseline"
    return _estimator(
        raw=options.disable_rewards_normalization,
        unscaled=options.disable_std_normalization or baseline_only,
        whitened=options.normalize_advantages or baseline_only,
    )


def estimators_by_flags() -> dict[str, Estimator]:
    """Fewest flags first."""
    estimators = {}
    for raw, unscaled, whitened in sorted(product((False, True), repeat=3), key=sum):
        flags = " ".join(flag for flag, given in zip(_FLAGS, (raw, unscaled, whitened), strict=True) if given)
        estimators[flags or "GRPO's defaults"] = _estimator(raw, unscaled, whitened)
    return estimators


def _estimator(raw: bool, unscaled: bool, whitened: bool) -> Estimator:
    return Estimator("none" if raw else "group_mean", "none" if raw or unscaled else "group_sample", whitened)
