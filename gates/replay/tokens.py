"""token-ledger: the tokens trained on are the tokens sampled, and the mask covers exactly the completion."""

from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.views import Batch, Step
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.objective import is_truncated, trainable_tokens
from rlqual.gates.phrases import some, token_difference

_STOPS = "Give the sampler and the trainer the same stop tokens."


def token_ledger(case: Case) -> None:
    for timeline, step in case.all_steps():
        for row in step.rows:
            case.cover("rows", recorded=1)
            with case.check("ids"):
                _check_row(case, step, row, timeline.sample_of(row))
    for _, batch in case.all_batches():
        for sample in batch.samples:
            with case.check("endings"):
                _check_ending(case, batch, sample)
    if not case.compared("rows") and not case.blind_spots:
        raise Unmeasured("no trained row was recorded")
    samples = [sample for batch in case.continuous.batches for sample in batch.samples if sample.tokens]
    truncated = {is_truncated(sample, case.declared) for sample in samples}
    if True not in truncated:
        case.did_not_arise("a truncated response")
    if False not in truncated:
        case.did_not_arise("an end token: no response stopped")


def _check_row(case: Case, step: Step, row: TrainedRow, sample: Sample | None) -> None:
    if sample is None:
        raise Unmeasured("a trained row could not be matched with its sample")
    _check_tokens(step, row, sample)
    with case.check("mask"):
        _check_mask(case, step, row, sample)
    if sample.second_hand:
        raise Unmeasured("the sampler's own tokens were not seen, only the trainer's copy of them")
    case.count("rows")
    case.count("trained_tokens", len(row.trained))
    case.cover("rows", compared=1)


def _check_ending(case: Case, batch: Batch, sample: Sample) -> None:
    sampling, tokens, which = case.declared.sampling, sample.tokens, f"sample {sample.id}"
    limit = sampling.max_new_tokens
    if limit is not None and len(tokens) > limit:
        raise Failed(
            batch, f"{which} has {len(tokens)} tokens, and at most {limit} are declared", "Check the length limit."
        )
    if sampling.stop_tokens is None:
        raise Unmeasured("no stop token is declared, so it is not known where responses end", "sampling.stop_tokens")
    if sample.finish == "abort":
        return
    early = [at for at, token in enumerate(tokens[:-1]) if token in sampling.stop_tokens]
    if early:
        raise Failed(
            batch, f"{which} goes on after its first end token (id {tokens[early[0]]}, position {early[0]})", _STOPS
        )
    stopped = bool(tokens) and tokens[-1] in sampling.stop_tokens
    if stopped and sample.finish != "stop":
        raise Failed(batch, f"{which} ends on the stop token {tokens[-1]}, but is marked truncated", _STOPS)
    if not stopped and (sample.finish == "stop" or len(tokens) < (limit or 0)):
        cause = f"{which} has no end token after {len(tokens)} of {limit} tokens, and is marked `{sample.finish}`"
        raise Failed(batch, cause, f"Keep the sampled end token in the completion. {_STOPS}")
    if not stopped and limit is None:  # its finish reason may only be read off the same tokens
        reason = "no length limit is declared, so a response that lost its end token would pass for truncated"
        raise Unmeasured(reason, "sampling.max_new_tokens")


def _check_tokens(step: Step, row: TrainedRow, sample: Sample) -> None:
    prompt, completion, which = sample.prompt_tokens, sample.tokens, f"sample {sample.id}"
    if row.tokens[: len(prompt)] != prompt or row.tokens[1:] == prompt + completion:
        ends_alike = completion and row.tokens[-len(completion) :] == completion
        trained_prompt = row.tokens[: -len(completion)] if ends_alike else row.tokens[: len(prompt)]
        raise Failed(
            step,
            f"the sampler's and the trainer's prompts differ for {which}; the sampler's has "
            f"{token_difference(prompt, trained_prompt)}",
            "Tokenize each prompt once, and hand the same ids to the sampler and the trainer.",
        )
    # Tokens after the completion are harmless unless the mask keeps them, and the mask is judged next.
    trained = row.tokens[len(prompt) :][: len(completion)]
    if trained != completion[: len(trained)]:
        raise Failed(
            step,
            f"the trained ids differ from the sampled ids in {which}: {token_difference(trained, completion)}",
            "Train on the sampled ids themselves; decoding and encoding again need not give them back.",
        )


def _check_mask(case: Case, step: Step, row: TrainedRow, sample: Sample) -> None:
    start = len(sample.prompt_tokens)
    expected = list(range(start, start + trainable_tokens(sample, case.declared)))
    if row.trained == expected and len(row.tokens) >= start + len(expected):
        return
    extra, missing = (sorted(set(a) - set(b)) for a, b in ((row.trained, expected), (expected, row.trained)))
    advice = "Build the mask from each completion's length, on the positions of the targets."
    if not expected:
        cause = "it is truncated and must be masked, yet is trained on"
    elif not row.trained:
        cause = "it is masked whole, as if it were truncated" if sample.finish == "stop" else "it is masked whole"
        advice = f"Declare objective.mask_truncated if that is meant. {_STOPS}"
        if case.declared.sampling.stop_tokens is None:  # so it may well be truncated
            raise case.unless_left_out(Failed(step, f"in sample {sample.id} {cause}", advice), "sampling.stop_tokens")
    elif missing == expected[:1] and extra in ([], [expected[-1] + 1]):
        cause = "the mask is offset by one position, too late: the first completion token is untrained"
    elif extra == [start - 1] and missing in ([], expected[-1:]):
        cause = "the mask is offset by one position, too early: the last prompt token is trained"
    elif missing == expected[-1:] and not extra and not is_truncated(sample, case.declared):
        cause = f"the sampled EOS (id {sample.tokens[-1]}) is outside the mask, so stopping is never trained"
        advice = "Build the mask from each completion's length; comparing with the pad id drops an EOS that equals it."
    elif extra:
        cause = f"the mask keeps {len(extra)} {'prompt' if extra[0] < start else 'padding'} tokens"
    elif missing:
        cause = f"the mask drops the completion's tokens {some(position - start for position in missing)}"
    else:
        cause = "the loss keeps tokens that the attention mask hides"
    raise Failed(step, f"in sample {sample.id} {cause}", advice)
