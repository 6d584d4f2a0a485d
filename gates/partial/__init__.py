"""Weaker forms of the gates, for files that a trainer saved by itself: no witness, probes or process ids."""

from collections.abc import Callable

from rlqual.gates.case import Case
from rlqual.gates.partial import adam, advantages, logprobs, signal, tokens

PARTIAL_GATES: dict[str, Callable[[Case], None]] = {
    "nonzero-masked-advantages": signal.nonzero_masked_advantages,
    "finite-gradients": signal.finite_gradients,
    "adam-state-change": adam.adam_state_change,
    "token-ledger": tokens.token_ledger,
    "logprob-agreement": logprobs.logprob_agreement,
    "advantage-replay": advantages.advantage_replay,
}
