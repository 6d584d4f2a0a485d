"""Every gate, in the order that reports show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlqual.gates import convergence
from rlqual.gates.chain import adam, heldout, inputs, resume, signal
from rlqual.gates.needs import RESTART, Check, needs
from rlqual.gates.replay import advantages, config, data, gradient, logprobs, rewards, sampler, tokens, update
from rlqual.gates.replay.draws import within_fixed_limits


@dataclass(frozen=True)
class Gate:
    name: str
    checks: Sequence[Check]
    stage: int  # of an update; among failures in one update, the earliest stage is the likely root
    chain: bool = False  # its failure blocks the chain's later links
    optional: bool = False  # it counts only where a plan requires it
    explains: Sequence[str] = ()  # the gates that read what it finds wrong
    explains_by_topic: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a dotted key, or its section
    explains_phase: str | None = None  # and every failure in this phase


_TABLE = (
    Gate(
        "input-audit",
        [inputs.pins_hold, inputs.workers_hold_the_inputs],
        stage=1,
        chain=True,
        explains=["sampler-weights", "token-ledger", "resume-recovery", "heldout-equality"],
    ),
    Gate(
        "mixed-reward-groups",
        [signal.mixed_reward_groups],
        stage=7,
        chain=True,
        explains=["gradient-replay", "update-replay"],
    ),
    Gate(
        "nonzero-masked-advantages",
        [signal.nonzero_masked_advantages],
        stage=9,
        chain=True,
        explains=["gradient-replay", "update-replay"],
    ),
    Gate(
        "finite-gradients",
        [signal.all_is_finite, signal.reward_makes_a_gradient],
        stage=11,
        chain=True,
        explains=["logprob-agreement", "sampler-weights", "gradient-replay", "update-replay"],
    ),
    Gate(
        "adam-state-change",
        [adam.checkpoints_change, adam.steps_change_the_state],
        stage=13,
        chain=True,
        explains=["update-replay", "convergence"],
    ),
    Gate("resume-recovery", [needs(RESTART)(resume.resume_recovery)], stage=15, chain=True, explains_phase="resume"),
    Gate("heldout-equality", [heldout.never_trained_on, heldout.models_agree], stage=16, chain=True),
    Gate(
        "effective-config",
        [config.effective_config],
        stage=2,
        explains_by_topic={
            "sampling": ["data-ledger", "token-ledger", "logprob-agreement"],
            "sampling.temperature": ["mixed-reward-groups", "gradient-replay"],
            "model": ["logprob-agreement", "finite-gradients", "gradient-replay", "update-replay"],
            "reward": ["reward-replay"],
            "objective": ["token-ledger", "advantage-replay", "gradient-replay"],
            "optimizer": ["adam-state-change", "update-replay"],
        },
    ),
    Gate("data-ledger", [data.data_ledger], stage=3, explains=["advantage-replay", "token-ledger", "resume-recovery"]),
    Gate(
        "token-ledger",
        [tokens.lengths_fit, tokens.trained_as_sampled, tokens.responses_end_as_declared],
        stage=5,
        explains=["nonzero-masked-advantages", "logprob-agreement", "gradient-replay"],
    ),
    Gate(
        "reward-replay",
        [rewards.reward_replay],
        stage=6,
        explains=["mixed-reward-groups", "finite-gradients", "resume-recovery"],
    ),
    Gate(
        "sampler-weights", [sampler.replicas_agree, sampler.holds_the_policy], stage=4, explains=["logprob-agreement"]
    ),
    Gate(
        "logprob-agreement",
        [within_fixed_limits, logprobs.match_a_plain_forward_pass, logprobs.reference_stands_still],
        stage=10,
        explains=["gradient-replay"],
    ),
    Gate(
        "advantage-replay",
        [advantages.follow_from_the_rewards, advantages.reach_the_loss],
        stage=8,
        explains=["nonzero-masked-advantages"],
    ),
    Gate("gradient-replay", [gradient.gradient_replay], stage=12, explains=["sampler-weights", "convergence"]),
    Gate("update-replay", [update.update_replay], stage=14),
    Gate("convergence", [convergence.convergence], stage=17, optional=True),
)
GATES = {gate.name: gate for gate in _TABLE}
GATE_NAMES = tuple(GATES)
CHAIN = tuple(gate.name for gate in _TABLE if gate.chain)
