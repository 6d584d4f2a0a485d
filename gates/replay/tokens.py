"""token-ledger: the tokens trained on are the tokens sampled, and the mask covers exactly what the policy drew."""

from itertools import groupby

from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.views import Batch, Step
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.needs import STOP_TOKENS, TRAINED_ROWS, needs
from rlqual.gates.objective import is_truncated
from rlqual.gates.phrases import some, token_difference

_STOPS = "Give the sampler and the trainer the same stop tokens."


def lengths_fit(case: Case) -> None:
    for phase in case.arm.phases:
        if phase.misaligned:
            update, problem = min(phase.misaligned.items())
            advice = "Give every response token one mask entry and one log-probability, a tool's tokens too."
            raise Failed(Place(phase.name, update, f"update {update}"), problem, advice)
    limit = case.declared.sampling.max_new_tokens
    for _, batch in case.all_batches():
        for sample in batch.samples:
            longest = max(map(len, _turns(sample)), default=0)
            if limit is not None and longest > limit:
                cause = f"sample {sample.id} has {longest} tokens, and at most {limit} are declared"
                raise Failed(batch, cause, "Check the length limit.")


@needs(TRAINED_ROWS)
def trained_as_sampled(case: Case) -> None:
    tokens = 0
    for timeline, step in case.all_steps():
        for row in step.rows:
            case.cover("rows", recorded=1)
            with case.check("ids"):
                _check_row(case, step, row, timeline.sample_of(row))
                case.count("rows")
                case.cover("rows", compared=1)
                tokens += len(row.trained)
    case.measured["trained_tokens"] = tokens
    if tokens and not STOP_TOKENS.met(case):
        case.held_in_part()
    samples = (sample for batch in case.continuous.batches for sample in batch.samples if len(sample.tokens))
    truncated = {is_truncated(sample, case.declared) for sample in samples}
    if True not in truncated:
        case.did_not_arise("a truncated response")
    if False not in truncated:
        case.did_not_arise("an end token: no response stopped")


@needs(STOP_TOKENS)
def responses_end_as_declared(case: Case) -> None:
    for _, batch in case.all_batches():
        for sample in batch.samples:
            with case.check("endings"):
                if sample.finish != "abort":
                    _check_ending(case, batch, sample)


def _turns(sample: Sample) -> list[list[int]]:
    """The offsets of each stretch that the policy drew in one go."""
    if sample.mask is None:
        return [sample.kept_offsets]
    return [list(turn) for drawn, turn in groupby(range(len(sample.mask)), sample.mask.__getitem__) if drawn]


def _check_row(case: Case, step: Step, row: TrainedRow, sample: Sample | None) -> None:
    if sample is None:
        raise Unmeasured("a trained row could not be matched with its sample")
    _check_tokens(step, row, sample)
    with case.check("mask"):
        _check_mask(case, step, row, sample)
    if sample.second_hand:
        raise case.lacks("draws", "the sampler's own tokens were not seen, only the trainer's copy of them")


def _check_ending(case: Case, batch: Batch, sample: Sample) -> None:
    stops, limit = case.declared.sampling.stop_tokens or [], case.declared.sampling.max_new_tokens
    tokens, turns, which = sample.tokens, _turns(sample), f"sample {sample.id}"
    if early := [at for turn in turns for at in turn[:-1] if tokens[at] in stops]:
        cause = f"{which} goes on after its first end token (id {tokens[early[0]]}, position {early[0]})"
        raise Failed(batch, cause, _STOPS)
    if sample.mask is not None and not any(sample.mask[-1:]):
        return  # the policy did not end it
    stopped, length = len(tokens) > 0 and tokens[-1] in stops, len(turns[-1])
    if stopped and sample.finish != "stop":
        raise Failed(batch, f"{which} ends on the stop token {tokens[-1]}, but is marked truncated", _STOPS)
    if not stopped and (sample.finish == "stop" or len(tokens) < (limit or 0)):
        cause = f"{which} has no end token after {length} of {limit} tokens, and is marked `{sample.finish}`"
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
    declared, start = case.declared, len(sample.prompt_tokens)
    drawn = [start + offset for offset in sample.kept_offsets]
    expected = [] if declared.objective.mask_truncated and is_truncated(sample, declared) else drawn
    if list(row.trained) == expected and len(row.tokens) > max(expected, default=-1):
        return
    if not len(row.trained) and sample.finish != "stop" and "objective.mask_truncated" in declared.assumed:
        case.did_not_arise("unfinished responses that the trainer masks whole")
        return
    extra, missing = sorted(set(row.trained) - set(expected)), sorted(set(expected) - set(row.trained))
    undrawn = sorted(at - start for at in set(extra) - set(drawn) if 0 <= at - start < len(sample.tokens))
    advice = "Build the mask from each completion's length, on the positions of the targets."
    if undrawn:
        cause = (
            f"the loss keeps {len(undrawn)} tool tokens, or others that the rollout masks, at the completion's "
            f"positions {some(undrawn, 8)}"
        )
        advice = "Carry the rollout's mask through to the loss, so that only what the policy drew is trained."
    elif drawn and not expected:
        cause = "it is truncated and must be masked, yet is trained on"
    elif not len(row.trained):
        cause = "it is masked whole, as if it were truncated" if sample.finish == "stop" else "it is masked whole"
        advice = f"Declare objective.mask_truncated if that is meant. {_STOPS}"
        if case.declared.sampling.stop_tokens is None:  # so it may well be truncated
            raise case.unless_left_out(Failed(step, f"in sample {sample.id} {cause}", advice), "sampling.stop_tokens")
    elif expected and missing == expected[:1] and extra in ([], [expected[-1] + 1]):
        cause = "the mask is offset by one position, too late: the first completion token is untrained"
    elif expected and extra == [start - 1] and missing in ([], expected[-1:]):
        cause = "the mask is offset by one position, too early: the last prompt token is trained"
    elif missing == [start + len(sample.tokens) - 1] and not extra and not is_truncated(sample, case.declared):
        cause = f"the sampled EOS (id {sample.tokens[-1]}) is outside the mask, so stopping is never trained"
        advice = "Build the mask from each completion's length; comparing with the pad id drops an EOS that equals it."
    elif extra:
        cause = f"the mask keeps {len(extra)} {'prompt' if extra[0] < start else 'padding'} tokens"
    elif missing:
        cause = f"the mask drops the completion's tokens {some(position - start for position in missing)}"
    else:
        cause = "the loss keeps tokens that the attention mask hides"
    raise Failed(step, f"in sample {sample.id} {cause}", advice)
