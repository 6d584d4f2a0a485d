"""token-ledger: the tokens trained on are the tokens sampled, and the mask covers exactly what the policy drew."""

from itertools import product

import numpy as np

from rlqual.evidence import Batch, Integers, Step
from rlqual.evidence.trajectories import Segment, Trajectory, begin_alike
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.needs import STOP_TOKENS, TRAINED_ROWS, needs
from rlqual.gates.objective import is_truncated, trainable_tokens
from rlqual.gates.phrases import FROM_LENGTHS, some, token_difference

_STOPS = "Give the sampler and the trainer the same stop tokens."


def lengths_fit(case: Case) -> None:
    for phase in case.arm.phases:
        if phase.misaligned:
            update, problem = min(phase.misaligned.items())
            advice = "Give every response token one mask entry and one log-probability, a tool's tokens too."
            raise Failed(Place(phase.name, update, f"update {update}"), problem, advice)
    limit = case.declared.sampling.max_new_tokens
    if "sampling.max_new_tokens" in case.declared.inferred and has_turns(case):
        return  # that is the first turn's, and a later one may have another
    for _, batch in case.all_batches():
        for sample in batch.samples:
            longest = max((end - start for start, end in sample.spans), default=0)
            if limit is not None and longest > limit:
                cause = f"sample {sample.id} has {longest} tokens, and at most {limit} are declared"
                raise Failed(batch, cause, "Check the length limit.")


@needs(TRAINED_ROWS)
def trained_as_sampled(case: Case) -> None:
    tokens = 0
    for timeline, step in case.all_steps():
        for segment in step.segments:
            case.cover("rows", recorded=1)
            with case.check("ids"):
                if (sample := timeline.sample_of(segment)) is None:
                    raise Unmeasured("a trained row could not be matched with its sample")
                _check_tokens(step, segment, sample)
                with case.check("mask"):
                    _check_mask(case, step, segment, sample)
                if sample.second_hand:
                    raise case.lacks("draws", "the sampler's own tokens were not seen, only the trainer's copy of them")
                case.count("rows")
                case.cover("rows", compared=1)
                tokens += len(segment.trained)
    case.measured["trained_tokens"] = tokens
    if tokens and not STOP_TOKENS.met(case):
        case.held_in_part()
    samples = (sample for batch in case.continuous.batches for sample in batch.samples if len(sample.completion))
    truncated = {is_truncated(sample, case.declared) for sample in samples}
    if True not in truncated:
        case.did_not_arise("a truncated response")
    if False not in truncated:
        case.did_not_arise("an end token: no response stopped")


@needs(STOP_TOKENS)
def responses_end_as_declared(case: Case) -> None:
    longest = None
    if has_turns(case):
        longest = np.max([_lengths(sample) for _, batch in case.all_batches() for sample in batch.samples], axis=0)
    for _, batch in case.all_batches():
        for sample in batch.samples:
            with case.check("endings"):
                if sample.finish != "abort":
                    _check_ending(case, batch, sample, longest)


def has_turns(case: Case) -> bool:
    samples = (sample for _, batch in case.all_batches() for sample in batch.samples)
    return any(len(sample.spans) > 1 or sample.encoded_prompt is not None for sample in samples)


def _lengths(sample: Trajectory) -> list[int]:
    """What a limit may count: the last turn, the sampled tokens, the completion or the whole context."""
    start, end = sample.spans[-1] if len(sample.sampled) else (0, 0)
    return [end - start, len(sample.sampled), len(sample.completion), len(sample.tokens)]


def _check_ending(case: Case, batch: Batch, sample: Trajectory, longest: Integers | None) -> None:
    """`longest` are the greatest `_lengths` of a run with several turns, which has limits besides the declared one."""
    sampling, spans, which = case.declared.sampling, sample.spans, f"sample {sample.id}"
    for (start, end), stop in product(spans, sampling.stops or []):
        if len(early := _places_of(stop, sample.tokens[start : end - 1])):
            found = f"end token (id {stop[0]}" if len(stop) == 1 else f"stop sequence (ids {stop}"
            position = start + early[0] - sample.prompt_length
            raise Failed(batch, f"{which} goes on after its first {found}, position {position})", _STOPS)
    for position in () if sample.string_stops is None else sample.string_stops:
        if position + 1 not in [end for _, end in spans]:
            cause = f"{which} goes on after a stop string (position {position - sample.prompt_length})"
            raise Failed(batch, cause, _STOPS)
    start, end = spans[-1] if spans else (sample.prompt_length, sample.prompt_length)
    limit, is_stopped = sampling.max_new_tokens, sampling.stops_at(sample, start, end)
    is_at_a_limit = len(sample.completion) >= (limit or 0)
    if longest is not None:
        is_at_a_limit = limit in _lengths(sample)[:3] or bool((longest == _lengths(sample)).any())
    is_at_a_limit |= len(sample.tokens) >= (sampling.max_context or np.inf)
    if end < len(sample.tokens):  # the policy did not end it, unless the mask hides that it did
        tail = len(sample.tokens) - end
        hidden = any(
            tail <= len(stop) and sample.tokens[-len(stop) :].tolist() == stop for stop in sampling.stops or []
        )
        was_cut = end - start in (0, limit) or (longest is not None and is_at_a_limit)
        if hidden and not (is_stopped or was_cut):
            cause = f"{which} ends on a stop that `sampled_mask` hides, so stopping is never trained"
            raise Failed(batch, cause, "Build the mask from each turn's length, not by comparing with the pad id.")
    elif is_stopped:
        if sample.finish != "stop" and longest is None:  # an episode may run out of turns
            raise Failed(batch, f"{which} ends on the stop token {sample.tokens[-1]}, but is marked truncated", _STOPS)
    elif sample.finish == "stop" or not is_at_a_limit:
        cause = f"{which} has no end token after {end - start} of {limit} tokens, and is marked `{sample.finish}`"
        mismatch = Failed(batch, cause, f"Keep the sampled end token or stop sequence in the completion. {_STOPS}")
        raise case.unless_left_out(mismatch, "sampling.stop_tokens") if sampling.stop_tokens is None else mismatch
    elif limit is None:  # its finish reason may only be read off the same tokens
        reason = "no length limit is declared, so a response that lost its end token would pass for truncated"
        raise Unmeasured(reason, "sampling.max_new_tokens")


def _places_of(stop: list[int], tokens: Integers) -> Integers:
    places = np.arange(len(tokens) - len(stop) + 1)
    for offset, token in enumerate(stop):
        places = places[tokens[places + offset] == token]
    return places


def _check_tokens(step: Step, segment: Segment, sample: Trajectory) -> None:
    if hidden := _hidden(segment, sample):
        whose = "prompt tokens" if hidden[0] < sample.prompt_length else "tokens that the sampler saw"
        ids = some(sorted({int(sample.tokens[at]) for at in hidden}))
        cause = f"in sample {sample.id} the attention mask hides {len(hidden)} {whose} (id {ids}, at {some(hidden)})"
        raise Failed(step, cause, FROM_LENGTHS)
    if len(segment.tokens) >= sample.prompt_length and begin_alike(segment.tokens, sample.tokens):
        return  # tokens after the completion are harmless unless the mask keeps them, and the mask is judged next
    prompt, completion, which = sample.prompt.tolist(), sample.completion.tolist(), f"sample {sample.id}"
    tokens = segment.tokens.tolist()
    if tokens[: len(prompt)] != prompt or tokens[1:] == prompt + completion:
        ends_alike = completion and tokens[-len(completion) :] == completion
        trained_prompt = tokens[: -len(completion)] if ends_alike else tokens[: len(prompt)]
        raise Failed(
            step,
            f"the sampler's and the trainer's prompts differ for {which}; the sampler's has "
            f"{token_difference(prompt, trained_prompt)}",
            "Tokenize each prompt once, and hand the same ids to the sampler and the trainer.",
        )
    difference = token_difference(tokens[len(prompt) :][: len(completion)], completion)
    advice = "Train on the sampled ids themselves; decoding and encoding again need not give them back."
    raise Failed(step, f"the trained ids differ from the sampled ids in {which}: {difference}", advice)


def _hidden(segment: Segment, sample: Trajectory) -> list[int]:
    """Positions that a trained token should attend to, and does not."""
    if not len(segment.trained):
        return []
    if begin_alike(segment.tokens, sample.tokens):
        return (
            [] if segment.unattended is None else segment.unattended[segment.unattended < segment.trained[-1]].tolist()
        )
    run = int(np.argmax(sample.tokens != sample.tokens[0]))  # at the start, it passes for left padding
    return list(range(run)) if 0 < run <= segment.column and begin_alike(segment.tokens, sample.tokens[run:]) else []


def _check_mask(case: Case, step: Step, segment: Segment, sample: Trajectory) -> None:
    declared, start = case.declared, sample.prompt_length
    due = sample.sampled[: trainable_tokens(sample, declared)]
    if np.array_equal(segment.trained, due) and len(segment.tokens) > due.max(initial=-1):
        return
    if sample.finish == "abort" and not len(segment.trained):
        return
    drawn, expected, trained = sample.sampled.tolist(), due.tolist(), set(segment.trained.tolist())
    if not len(segment.trained) and sample.finish != "stop" and "objective.mask_truncated" in declared.assumed:
        case.did_not_arise("unfinished responses that the trainer masks whole")
        return
    extra, missing = sorted(trained - set(expected)), sorted(set(expected) - trained)
    undrawn = sorted(at - start for at in set(extra) - set(drawn) if start <= at < len(sample.tokens))
    advice = "Build the mask from each completion's length, on the positions of the targets."
    if undrawn:
        cause = (
            f"the loss keeps {len(undrawn)} tool tokens, or others that the rollout masks, at the completion's "
            f"positions {some(undrawn, 8)}"
        )
        advice = "Carry the rollout's mask through to the loss, so that only what the policy drew is trained."
    elif drawn and not expected:
        cause = "it is truncated and must be masked, yet is trained on"
    elif not len(segment.trained):
        cause = "it is masked whole, as if it were truncated" if sample.finish == "stop" else "it is masked whole"
        advice = f"Declare objective.mask_truncated if that is meant. {_STOPS}"
        if case.declared.sampling.stops is None:  # so it may well be truncated
            raise case.unless_left_out(Failed(step, f"in sample {sample.id} {cause}", advice), "sampling.stop_tokens")
    elif expected and missing == expected[:1] and extra in ([], [expected[-1] + 1]):
        cause = "the mask is offset by one position, too late: the first completion token is untrained"
    elif expected and extra == [start - 1] and missing in ([], expected[-1:]):
        cause = "the mask is offset by one position, too early: the last prompt token is trained"
    elif missing == [len(sample.tokens) - 1] and not extra and not is_truncated(sample, case.declared):
        cause = f"the sampled EOS (id {sample.tokens[-1]}) is outside the mask, so stopping is never trained"
        advice = "Build the mask from each completion's length; comparing with the pad id drops an EOS that equals it."
    elif extra:
        cause = f"the mask keeps {len(extra)} {'prompt' if extra[0] < start else 'padding'} tokens"
        advice += " A row that packs several samples needs `position_ids=`, which start at 0 for each."
    elif missing:
        cause = f"the mask drops the completion's tokens {some(position - start for position in missing)}"
    else:
        cause = "the loss keeps tokens that the attention mask hides"
    raise Failed(step, f"in sample {sample.id} {cause}", advice)
