"""Every gate, in the order that reports show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlqual.gates import convergence, reward_functions
from rlqual.gates.chain import adam, heldout, inputs, resume, signal
from rlqual.gates.needs import RESTART, Check, needs
from rlqual.gates.replay import advantages, config, data, gradient, logprobs, rewards, sampler, tokens, update
from rlqual.gates.replay.draws import within_fixed_limits
from rlqual.gates.replay.reference import reference_moves_as_declared
from rlqual.gates.replay.reward_probes import pays_for_the_right_thing


@dataclass(frozen=True)
class Gate:
    name: str
    claim: str  # what a pass means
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
        "Every worker ran the pinned packet, weights, reward and source.",
        [inputs.pins_hold, inputs.workers_hold_the_inputs],
        stage=1,
        chain=True,
        explains=["sampler-weights", "token-ledger", "resume-recovery", "heldout-equality"],
    ),
    Gate(
        "mixed-reward-groups",
        "Some group's rewards differ, so there is something to learn from.",
        [signal.mixed_reward_groups, reward_functions.warn_of_a_weak_signal],
        stage=7,
        chain=True,
        explains=["gradient-replay", "update-replay"],
    ),
    Gate(
        "nonzero-masked-advantages",
        "A nonzero advantage falls on a token that the loss mask keeps.",
        [signal.nonzero_masked_advantages],
        stage=9,
        chain=True,
        explains=["gradient-replay", "update-replay"],
    ),
    Gate(
        "finite-gradients",
        "Gradients are finite, and the reward term gives one.",
        [signal.all_is_finite, signal.reward_makes_a_gradient],
        stage=11,
        chain=True,
        explains=["logprob-agreement", "sampler-weights", "gradient-replay", "update-replay"],
    ),
    Gate(
        "adam-state-change",
        "Adam's moments and the weights moved because of the gradient.",
        [adam.checkpoints_change, adam.steps_change_the_state],
        stage=13,
        chain=True,
        explains=["update-replay", "convergence"],
    ),
    Gate(
        "resume-recovery",
        "New processes held exactly what was saved, and went on as the continuous run did.",
        [needs(RESTART)(resume.resume_recovery)],
        stage=15,
        chain=True,
        explains_phase="resume",
    ),
    Gate(
        "heldout-equality",
        "The continuous, resumed and exported models agree on the held-out prompts.",
        [heldout.apart_from_training, heldout.never_trained_on, heldout.models_agree],
        stage=16,
        chain=True,
    ),
    Gate(
        "effective-config",
        "The live model, sampler, loss and optimizer hold the declared settings.",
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
    Gate(
        "data-ledger",
        "Prompts came in the declared order, and each sample was trained on under its own.",
        [data.data_ledger],
        stage=3,
        explains=["advantage-replay", "token-ledger", "resume-recovery"],
    ),
    Gate(
        "token-ledger",
        "The tokens trained on are the tokens sampled, and the mask covers the completion alone.",
        [tokens.lengths_fit, tokens.trained_as_sampled, tokens.responses_end_as_declared],
        stage=5,
        explains=["nonzero-masked-advantages", "logprob-agreement", "gradient-replay"],
    ),
    Gate(
        "reward-replay",
        "Scoring again gives the recorded rewards, shaped once, and no probe shows a function wrong.",
        [
            reward_functions.report_functions,
            rewards.no_error_is_swallowed,
            rewards.reward_replay,
            pays_for_the_right_thing,
        ],
        stage=6,
        explains=["mixed-reward-groups", "finite-gradients", "resume-recovery"],
    ),
    Gate(
        "sampler-weights",
        "The sampler ran the policy version that it claims, and all replicas agree.",
        [sampler.replicas_agree, sampler.holds_the_policy],
        stage=4,
        explains=["logprob-agreement"],
    ),
    Gate(
        "logprob-agreement",
        "The sampler's and the trainer's log-probabilities equal a plain forward pass's.",
        [within_fixed_limits, logprobs.match_a_plain_forward_pass, reference_moves_as_declared],
        stage=10,
        explains=["gradient-replay"],
    ),
    Gate(
        "advantage-replay",
        "Advantages follow from the rewards by the declared estimator.",
        [advantages.follow_from_the_rewards, advantages.reach_the_loss],
        stage=8,
        explains=["nonzero-masked-advantages"],
    ),
    Gate(
        "gradient-replay",
        "The gradient is that of the declared objective.",
        [gradient.gradient_replay],
        stage=12,
        explains=["sampler-weights", "convergence"],
    ),
    Gate(
        "update-replay",
        "Weights and moments follow from the gradient by the declared clipping, schedule and step.",
        [update.update_replay],
        stage=14,
    ),
    Gate(
        "convergence",
        "Sampled held-out reward rose by more than chance.",
        [convergence.convergence],
        stage=17,
        optional=True,
    ),
)
GATES = {gate.name: gate for gate in _TABLE}
GATE_NAMES = tuple(GATES)
CHAIN = tuple(gate.name for gate in _TABLE if gate.chain)
