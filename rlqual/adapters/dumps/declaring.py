"""What the files and the user's flags say of a run, and for each gate what would measure it."""

from itertools import product

from rlqual.adapters.dumps.options import DumpOptions
from rlqual.evidence.declaration import Estimator

_CHECK = "`rlqual check` measures it, on a script that uses TRL or rlqual.recorder"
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
    "witness": "without a plain forward pass, an error that sampler and trainer share is unseen",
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


def estimator_of(options: DumpOptions) -> Estimator:
    baseline_only = options.estimator == "reinforce_plus_plus_baseline"
    return _estimator(
        raw=options.disable_rewards_normalization,
        unscaled=options.disable_std_normalization or baseline_only,
        whitened=options.normalize_advantages or baseline_only,
    )


def declares_estimator(options: DumpOptions) -> bool:
    return options.estimator is not None or estimator_of(options) != Estimator()


def estimators_by_flags() -> dict[str, Estimator]:
    """Fewest flags first."""
    estimators = {}
    for raw, unscaled, whitened in sorted(product((False, True), repeat=3), key=sum):
        flags = " ".join(flag for flag, given in zip(_FLAGS, (raw, unscaled, whitened), strict=True) if given)
        estimators[flags or "GRPO's defaults"] = _estimator(raw, unscaled, whitened)
    return estimators


def _estimator(raw: bool, unscaled: bool, whitened: bool) -> Estimator:
    return Estimator("none" if raw else "group_mean", "none" if raw or unscaled else "group_sample", whitened)
