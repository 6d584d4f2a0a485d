"""Every fault changes the outcome, fails a listed gate with a message that names it, and has a twin that passes."""

import importlib
import re

import pytest

from rlqual.faults.catalogue import RECIPES, catalogue
from rlqual.faults.trials import Finding
from rlqual.gates.table import GATE_NAMES

# What the message must say, by fault and gate.
CAUSES = {
    "sampler-defaults-override": {"effective-config": "temperature: declared 1.0.*sampler used 0.1"},
    "adam-option-dropped": {"effective-config": "epsilon.*0.0001.*1e-08"},
    "epoch-wrap-short-batch": {"data-ledger": "short batch at the epoch wrap.*missing"},
    "shared-sampling-seed": {"data-ledger": "workers 0 and 1.*identical rollouts"},
    "prompt-completion-mispaired": {"data-ledger": r"drawn for prompt \w+.*trained under prompt \w+"},
    "retokenised-completion": {"token-ledger": r"trained ids differ from the sampled ids.*position \d+"},
    "double-bos": {"token-ledger": "extra BOS"},
    "eos-masked-as-pad": {"token-ledger": "EOS.*outside the mask"},
    "mask-shifted-by-one": {"token-ledger": "offset by one.*first completion token"},
    "rewards-permuted": {"reward-replay": "belong to other rows"},
    "reward-sees-prompt": {"reward-replay": "prompt and completion together"},
    "sampler-never-updated": {"sampler-weights": "weights of step 0"},
    "sampler-ignores-adapter": {"sampler-weights": "without the adapter"},
    "trainer-ignores-temperature": {"logprob-agreement": "trainer's.*match temperature 1"},
    "attention-mask-dropped": {"logprob-agreement": "confined to padded rows"},
    "dropout-in-scoring": {"logprob-agreement": "dropout is active"},
    "reward-error-becomes-zero": {"mixed-reward-groups": "all rewards are 0"},
    "groups-interleaved": {"advantage-replay": "baseline spans several prompts"},
    "unscored-counts-as-zero": {"advantage-replay": "unscored row is counted as reward 0"},
    "stop-token-unrecognised": {"nonzero-masked-advantages": "all marked truncated"},
    "empty-mask-nan": {"finite-gradients": "non-finite.*no loss tokens"},
    "wrong-window-normaliser": {"gradient-replay": r"right direction and 0\.[3-6].*wrong denominator"},
    "mean-of-microbatch-means": {"gradient-replay": "normalised per micro-batch"},
    "per-worker-token-mean": {"gradient-replay": "normalised per worker"},
    "zero-grad-each-microbatch": {"gradient-replay": "last micro-batch only"},
    "gradients-not-reduced": {"gradient-replay": "one worker's share.*replicas differ"},
    "kl-detached": {"gradient-replay": "matches beta = 0 "},
    "adapter-frozen": {"finite-gradients": "no trainable parameters"},
    "bf16-update-rounded-away": {"update-replay": r"bfloat16 rounding.*\d+% of the weights are unchanged"},
    "schedule-runs-too-fast": {"update-replay": "learning rate used at step 2.*schedule"},
    "resume-drops-optimizer": {"resume-recovery": "not restored.*moments and step count"},
    "resume-moves-reference": {"resume-recovery": "reference model changed"},
    "resume-reseeds-rng": {"resume-recovery": "RNG state.*rollouts differ"},
    "resume-skips-epoch": {"resume-recovery": "after 2 updates where 4 were expected.*epoch is skipped"},
    "export-omits-adapter": {"heldout-equality": "differs from the live model.*matches the base"},
    "loss-sign-flipped": {"gradient-replay": "opposite way", "convergence": "does not rise"},
    "worker-lacks-length-config": {"effective-config": "shaping", "reward-replay": "shaping was not applied"},
    "support-not-renormalised": {"logprob-agreement": "renormalis"},
    "token-mean-as-sample-mean": {"gradient-replay": "matches `sample_mean`"},
    "hidden-top-k": {"logprob-agreement": "top.k.*50"},
    "same-shuffle-every-epoch": {"data-ledger": "epoch 2 replays the order of epoch 1"},
    "length-omits-end-token": {"reward-replay": "shaping is not the declared one"},
    "epsilon-inside-root": {"advantage-replay": "epsilon.*root"},
    "clip-bounds-swapped": {"gradient-replay": "clip_low 0.28.*clip_high 0.2"},
    "loop-state-detached": {"gradient-replay": "backward pass"},
    "bf16-gradient-buffer": {"gradient-replay": "bfloat16"},
    "clip-counts-tied-twice": {"update-replay": "scaled by.*declared limit is 0.1"},
    "decay-ignores-schedule": {"update-replay": "decay"},
    "resume-drops-old-logprobs": {"resume-recovery": "old log-probabilities differ"},
    "export-rounded-to-bf16": {"heldout-equality": "export differs from the live model"},
}
FAULTS = [entry.id for entry in catalogue().values() if entry.is_fault and not entry.job]
# One for each gate; where there is a choice, one whose twin is a healthy case's run too.
QUICK = {
    "sampler-defaults-override",
    "shared-sampling-seed",
    "retokenised-completion",
    "rewards-permuted",
    "sampler-never-updated",
    "dropout-in-scoring",
    "reward-error-becomes-zero",
    "groups-interleaved",
    "stop-token-unrecognised",
    "empty-mask-nan",
    "kl-detached",
    "bf16-update-rounded-away",
    "resume-skips-epoch",  # it has a phase without an update
    "export-omits-adapter",
    "loss-sign-flipped",
}


@pytest.mark.parametrize(
    ("fault", "size"),
    [(fault, "small") for fault in sorted(QUICK)]
    + [pytest.param(fault, "shipped", marks=pytest.mark.long) for fault in FAULTS],
)
def test_a_fault_is_caught_and_named(trial, fault, size):
    tried = trial(fault, size)
    assert tried.twin.problems == []
    assert tried.changed_the_outcome
    assert tried.finding is Finding.CAUGHT, tried.run.problems
    for gate, wording in CAUSES[fault].items():
        assert gate in tried.entry.gates
        assert re.search(wording, tried.run.causes[gate]), tried.run.causes[gate]


def test_the_entries_are_whole():
    entries = [entry for entry in catalogue().values() if not entry.job]
    assert list(CAUSES) == FAULTS
    assert {gate for fault in QUICK for gate in CAUSES[fault]} == {gate for fault in FAULTS for gate in CAUSES[fault]}
    assert sum(entry.is_fault and entry.thread is not None for entry in entries) == 36
    assert {gate for entry in entries for gate in entry.gates} == set(GATE_NAMES) - {"input-audit"}
    assert {entry.recipe for entry in entries} == set(RECIPES)
    for module, name in (entry.parts.split(":") for entry in entries if entry.is_fault):
        assert callable(getattr(importlib.import_module(module), name))


def test_the_evidence_does_not_say_which_fault_is_in(trial):
    files = [path for path in trial("kl-detached").run.folder.rglob("*") if path.is_file()]
    assert len(files) > 10
    assert [path for path in files if re.search(rb"kl.detached|injections", path.read_bytes())] == []
