"""What each gate's check says of itself in the UI."""

_CLAIMS = {
    "input-audit": "Every worker ran the pinned packet, weights, reward and source.",
    "mixed-reward-groups": "Some group's rewards differ, so there is something to learn from.",
    "nonzero-masked-advantages": "A nonzero advantage falls on a token that the loss mask keeps.",
    "finite-gradients": "Gradients are finite, and the reward term gives one.",
    "adam-state-change": "Adam's moments and the weights moved because of the gradient.",
    "resume-recovery": "New processes held exactly what was saved, and went on as the continuous run did.",
    "heldout-equality": "The continuous, resumed and exported models agree on the held-out prompts.",
    "effective-config": "The live model, sampler, loss and optimizer hold the declared settings.",
    "data-ledger": "Prompts came in the declared order, and each sample was trained on under its own.",
    "token-ledger": "The tokens trained on are the tokens sampled, and the mask covers the completion alone.",
    "reward-replay": "Scoring again gives the recorded rewards, shaped once.",
    "sampler-weights": "The sampler ran the policy version that it claims, and all replicas agree.",
    "logprob-agreement": "The sampler's and the trainer's log-probabilities equal a plain forward pass's.",
    "advantage-replay": "Advantages follow from the rewards by the declared estimator.",
    "gradient-replay": "The gradient is that of the declared objective.",
    "update-replay": "Weights and moments follow from the gradient by the declared clipping, schedule and step.",
    "convergence": "Sampled held-out reward rose by more than chance.",
}


def claim(gate: str) -> str:
    need = "It is measured on request" if gate == "convergence" else "It must pass, unless it is waived or accepted"
    return f"{_CLAIMS[gate]} {need}."
