"""heldout-equality: the continuous, the resumed and the exported model behave alike on prompts never trained on."""

import numpy as np

from rlqual.evidence.records import Decode, Export
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.chain.repeatability import Launches, decodes_of, must_repeat
from rlqual.gates.needs import NONDETERMINISTIC, RESTART, needs
from rlqual.gates.phrases import token_difference
from rlqual.reference.tolerances import HELDOUT_ATOL, HELDOUT_RTOL, USELESS_NATS, logprob_tolerance

_SAME_DECODING = "Check that both decode greedily, in eval mode, with the same batching and restored buffers."


@needs(RESTART)
def models_agree(case: Case) -> None:
    continuous, resumed = decodes_of(case.arm.continuous), decodes_of(case.arm.resume)
    if not (continuous and resumed):
        raise Unmeasured("held-out prompts were not decoded in both the continuous and the resume phase")
    tokens = sum(len(decode.tokens) for decode in continuous.values())
    case.measured.update(prompts=len(continuous), tokens=tokens)
    case.cover("held-out prompts", recorded=len(continuous))
    place = Place("resume", case.declared.updates + 1, "held-out prompts")
    with case.check("decodes"):
        _compare_runs(case, place, continuous, resumed)
    if not tokens:
        raise Unmeasured("the held-out decodes are empty")
    if case.arm.plan.declared is None:
        case.did_not_arise("the script's own final save")
    if export := case.arm.resume.workers[0].export:
        _require_faithful(case, place, export)
    elif case.declared.omits("export="):
        case.did_not_arise("an export: the loop names none")
    else:
        raise Unmeasured("no export was reloaded, to compare with the live model", "export=")


def _compare_runs(case: Case, place: Place, continuous: dict[str, Decode], resumed: dict[str, Decode]) -> None:
    runs = Launches(case)
    if runs.exact and (case.declared.deterministic or continuous == resumed):
        _require_equal(case, place, continuous, resumed)
        case.cover("held-out prompts", compared=len(continuous))
        return
    saved, restored = (phase.workers[0].scores for phase in (case.arm.split, case.arm.resume))
    if must_repeat(case) or not (saved and restored and any(saved.logprobs)):
        reason = "the stack is nondeterministic, so two runs need not decode alike; see resume-recovery"
        raise Unmeasured(reason, NONDETERMINISTIC)
    # The two runs have parted, but the saved and the restored model hold the same weights.
    tolerance = logprob_tolerance(saved.dtype, max(saved.noise, restored.noise))
    gap = _gap(saved.logprobs, restored.logprobs)
    if not case.within("restored_gap", gap, "restored_tolerance", min(tolerance, USELESS_NATS)):
        cause = f"the restored model scores them {gap:.2g} nats from the saved one (tolerance {tolerance:.2g})"
        raise Failed(place, cause, "Something that the model reads is not in the checkpoint; save and restore it.")
    case.cover("held-out prompts", compared=len(saved.logprobs))


def apart_from_training(case: Case) -> None:
    shared, count = case.declared.data.evaluation_overlap or (0, 0)
    if shared:
        case.warn(
            "data", f"{shared} of {count} evaluation rows are training rows, so its scores will flatter the model."
        )


@needs(RESTART)
def never_trained_on(case: Case) -> None:
    heldout = decodes_of(case.arm.continuous) | decodes_of(case.arm.resume)
    by_tokens = {tuple(decode.prompt_tokens): prompt for prompt, decode in heldout.items()}
    for _, batch in case.all_batches():
        for sample in batch.samples:
            leaked = sample.prompt_id if sample.prompt_id in heldout else by_tokens.get(tuple(sample.prompt.tolist()))
            if leaked:
                cause = f"the held-out prompt {leaked} was trained on"
                raise Failed(batch, cause, "Keep the two splits apart.", "leak")


def _require_equal(case: Case, place: Place, continuous: dict[str, Decode], resumed: dict[str, Decode]) -> None:
    if continuous.keys() != resumed.keys():
        raise Failed(place, "the two phases decoded different prompts", "Hold out the same prompts in every phase.")
    case.measured.update(atol=HELDOUT_ATOL, rtol=HELDOUT_RTOL, largest_gap=0.0)
    for prompt, decode in continuous.items():
        again = resumed[prompt]
        if again.tokens != decode.tokens:
            difference = token_difference(again.tokens, decode.tokens)
            cause = f"the resumed model answers prompt {prompt} with other tokens ({difference})"
            raise Failed(place, cause, _SAME_DECODING)
        if not len(decode.logprobs) == len(again.logprobs) == len(decode.tokens):
            raise Unmeasured("the held-out decodes lack log-probabilities")
        gaps = abs(np.subtract(again.logprobs, decode.logprobs))
        case.largest("largest_gap", gaps.max(initial=0))
        if not (gaps <= HELDOUT_ATOL + HELDOUT_RTOL * np.abs(decode.logprobs)).all() or not np.isfinite(gaps).all():
            cause = f"on prompt {prompt} the resumed model's log-probabilities differ by {gaps.max():.2g}"
            raise Failed(place, cause, _SAME_DECODING)


def _require_faithful(case: Case, place: Place, export: Export) -> None:
    tolerance = logprob_tolerance(export.dtype, export.noise)
    if not (export.live and export.initial) or list(map(len, export.live)) != list(map(len, export.reloaded)):
        raise Unmeasured("the export's scores are incomplete")
    gap = _gap(export.reloaded, export.live)
    case.measured.update(export_gap=gap, export_tolerance=tolerance)
    moved, from_base = _gap(export.live, export.initial), _gap(export.reloaded, export.initial)
    untrained = moved > logprob_tolerance("float32", 0) and from_base < 0.01 * moved  # however wide the tolerance
    if untrained or not (gap <= tolerance and np.isfinite(tolerance)):
        cause = f"the reloaded export differs from the live model by {gap:.2g} nats (tolerance {tolerance:.2g})"
        if from_base <= tolerance:
            cause += ", and matches the base model that training started from"
        elif 0 < gap < 1:
            cause += "; a gap of this size may come from rounding the weights to 16 bits on the way"
        advice = "Export the trained weights, with any adapter merged or saved beside them."
        raise Failed(place, cause, advice, "export")
    if (gap if export.same_weights else tolerance) > USELESS_NATS:
        raise Unmeasured(f"rounding to {export.dtype} alone moves the export too far to judge it; export in float32")
    if moved <= logprob_tolerance("float32", 0):
        case.did_not_arise("telling the export from the initial model: training moved it less than the tolerance")
        return
    if export.same_weights:
        return
    # An export's own dtype sets its tolerance, so it must also lie much nearer to the live model than training began.
    on_prompts = [scores[: len(first)] for scores, first in zip(export.reloaded, export.initial, strict=False)]
    if (near := _gap(on_prompts, export.live)) > max(moved / 2, logprob_tolerance("float32", 0)):
        raise Unmeasured(
            f"training moved the model by {moved:.2g} nats, and the export in {export.dtype} lies {near:.2g} from it, "
            "so it is not known to hold the update; export in float32, or run more updates"
        )


def _gap(some: list[list[float]], others: list[list[float]]) -> float:
    """Over the tokens that both scored; NaN if any is."""
    gaps = [a - b for one, other in zip(some, others, strict=False) for a, b in zip(one, other, strict=False)]
    return float(np.abs(gaps).max(initial=0))
