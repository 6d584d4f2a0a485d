"""The gates' names, in the order that reports show them."""

CHAIN = (
    "input-audit",
    "mixed-reward-groups",
    "nonzero-masked-advantages",
    "finite-gradients",
    "adam-state-change",
    "resume-recovery",
    "heldout-equality",
)
REPLAYS = (
    "effective-config",
    "data-ledger",
    "token-ledger",
    "reward-replay",
    "sampler-weights",
    "logprob-agreement",
    "advantage-replay",
    "gradient-replay",
    "update-replay",
)
GATE_NAMES = (*CHAIN, *REPLAYS, "convergence")
