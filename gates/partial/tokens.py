"""token-ledger, where the rollout itself says which tokens to train on, as it does around a tool's output."""

from rlqual.evidence.records import Sample, TrainedRow
from rlqual.evidence.views import Step
from rlqual.gates.case import Case, Failed, Place
from rlqual.gates.phrases import some, token_difference

_ALIGN = "Give every response token one mask entry and one log-probability, a tool's tokens too."


def token_ledger(case: Case) -> None:
    for phase in case.arm.phases:
        for update, problem in phase.misaligned.items():
            raise Failed(Place(phase.name, update, f"update {update}"), problem, _ALIGN)
    for timeline, step in case.all_steps():
        for row in step.rows:
            drawn = timeline.sample_of(row)
            case.cover("rows", recorded=1, compared=drawn is not None and not drawn.second_hand)
            if drawn is not None and not drawn.second_hand:
                _check_row(case, step, row, drawn)
    if not case.measured.get("trained_tokens"):
        raise case.unrecorded("token-ledger")
    case.held_in_part("tokens and masks agree, but the files hold no stop tokens, to show where responses end")


def _check_row(case: Case, step: Step, row: TrainedRow, sample: Sample) -> None:
    sampled = sample.prompt_tokens + sample.tokens
    if row.tokens != sampled:
        difference = token_difference(row.tokens, sampled)
        raise Failed(
            step,
            f"the trained ids differ from the sampled ids in sample {sample.id}, {difference}",
            "Train on the sampled ids themselves; decoding and encoding again need not give them back.",
        )
    meant, kept = sample.kept_offsets, [position - len(sample.prompt_tokens) for position in row.trained]
    case.count("rows")
    case.count("trained_tokens", len(kept))
    if kept == meant:
        return
    if not kept and sample.finish != "stop":
        case.did_not_arise("unfinished responses that the trainer masks whole")
        return
    extra, missing = sorted(set(kept) - set(meant)), sorted(set(meant) - set(kept))
    if extra and extra[0] < 0:
        cause = f"the mask keeps {sum(at < 0 for at in extra)} prompt tokens"
    elif extra:
        cause = f"the mask keeps response tokens that the rollout masks ({some(extra)})"
    elif missing == [len(sample.tokens) - 1] and sample.finish == "stop":
        cause = f"the end token (id {sample.tokens[-1]}) is outside the mask, so stopping is never trained"
    else:
        cause = f"the mask drops response tokens that the rollout keeps ({some(missing)})"
    raise Failed(step, f"in sample {sample.id} {cause}", "Check what changes the mask between rollout and loss.")
