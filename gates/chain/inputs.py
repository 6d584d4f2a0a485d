"""input-audit: every worker holds the weights, source and prompts that were meant."""

from rlqual.evidence.records import Start
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.wording import short, some, token_difference

_TOKENIZE = "Encode each prompt once, with the model's own chat template, no added special tokens and no length cut."


def input_audit(case: Case) -> None:
    plan = case.arm.plan
    for what, pin in plan.pins.items():
        _require_pinned(Place(), what, plan.inputs.hashes.get(what), pin)
    starts = [
        (Place(phase.name, 0, f"worker {worker.rank}"), worker.start)
        for phase in case.arm.phases
        for worker in phase.workers
        if worker.start
    ]
    if not starts:
        raise Unmeasured("no worker got as far as recording its inputs")
    first = starts[0][1].inputs
    hashes = first.hashes | plan.inputs.hashes
    prompts = first.prompt_tokens | plan.inputs.prompt_tokens
    case.measured.update(workers=len(starts), prompts=len(prompts), sha256=hashes, pinned=sorted(plan.pins))
    for place, start in starts:
        _audit_worker(case, place, start, hashes, prompts)

    for _, batch in case.all_batches():
        for sample in batch.samples:
            expected = prompts.get(sample.prompt_id, sample.prompt_tokens)
            if sample.prompt_tokens != expected:
                difference = token_difference(sample.prompt_tokens, expected)
                cause = f"prompt {sample.prompt_id} reached the sampler other than the tokenizer gives it: {difference}"
                raise Failed(batch, cause, _TOKENIZE, "prompt")
    unhashed = {
        what for what in hashes.keys() | plan.pins.keys() for _, start in starts if what not in start.inputs.hashes
    }
    if unhashed or not hashes:
        raise Unmeasured(f"a worker recorded no hash of its {some(sorted(unhashed)) or 'inputs'}")
    if not plan.pins:
        case.did_not_arise("pins: none is declared, so the hashes are only compared between processes")
    if not prompts:
        case.did_not_arise("prompt tokens: there is no independent encoding to compare with")


def _audit_worker(
    case: Case, place: Place, start: Start, hashes: dict[str, str], prompts: dict[str, list[int]]
) -> None:
    plan = case.arm.plan
    for what, found in start.inputs.hashes.items():
        _require_pinned(place, what, found, plan.pins.get(what))
        if found != hashes.get(what, found):
            other = "the driver's" if what in plan.inputs.hashes else "the first worker's"
            raise Failed(
                place,
                f"the hash of its {what} ({short(found)}) differs from {other} ({short(hashes[what])})",
                "Give every worker the same files, change nothing while a run is under way, and seed random weights.",
                what,
            )
    for prompt, tokens in start.inputs.prompt_tokens.items():
        if tokens != prompts.get(prompt, tokens):
            difference = token_difference(tokens, prompts[prompt])
            raise Failed(
                place, f"prompt {prompt} differs from the tokenizer's own ids: {difference}", _TOKENIZE, "prompt"
            )


def _require_pinned(place: Place, what: str, found: str | None, pin: str | None) -> None:
    if found and pin and found != pin.lower():
        raise Failed(
            place,
            f"the SHA-256 of the {what} is {found}, which differs from the pin {short(pin)}",
            "Restore what was pinned, or change the pin if this is what you mean to qualify.",
        )
