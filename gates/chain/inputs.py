"""input-audit: every worker holds the weights, source and prompts that were meant."""

from rlqual.evidence import Batch, Start, Trajectory
from rlqual.gates.case import Case, Failed, Place, Unmeasured
from rlqual.gates.phrases import FROM_LENGTHS, short, some, token_difference

_TOKENIZE = "Encode each prompt once, with the model's own chat template, no added special tokens and no length cut."


def pins_hold(case: Case) -> None:
    plan = case.arm.plan
    for what, pin in plan.pins.items():
        with case.check(what):
            _require_pinned(Place(), what, plan.inputs.hashes.get(what), pin)


def workers_hold_the_inputs(case: Case) -> None:
    plan = case.arm.plan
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
    encoded = [start.inputs.prompt_tokens for _, start in reversed(starts)] + [plan.inputs.prompt_tokens]
    prompts = {prompt: tokens for known in encoded for prompt, tokens in known.items()}
    workers = len(case.arm.workers)
    case.cover("workers", recorded=workers, compared=len(starts))
    if len(starts) < workers:
        case.could_not_look("a worker did not record its inputs")
    if plan.declared and not (plan.inputs.hashes and all(encoded)):  # for a recipe, each process reads them itself
        case.could_not_look("the driver or a worker did not record its own hashes and prompts")
    named = prompts.keys() | {
        sample.prompt_id
        for _, batch in case.all_batches()
        for sample in batch.samples
        if sample.encoded_prompt is not None
    }
    case.measured.update(workers=len(starts), prompts=len(named), sha256=hashes, pinned=sorted(plan.pins))
    for place, start in starts:
        _audit_worker(case, place, start, hashes, prompts)

    for _, batch in case.all_batches():
        for sample in batch.samples:
            due = prompts.get(sample.prompt_id) if sample.encoded_prompt is None else sample.encoded_prompt.tolist()
            case.cover("prompts", recorded=1, compared=due is not None)
            with case.check("prompt"):
                _audit_prompt(batch, sample, due)
    if case.declared.omits("rows="):
        case.could_not_look("the training rows were not given, so they have no hash", "rows=")
    wanted = hashes.keys() | plan.pins.keys()
    unhashed = {what for _, start in starts for what in wanted - start.inputs.hashes.keys()}
    if unhashed or not hashes:
        raise Unmeasured(f"a worker recorded no hash of its {some(sorted(unhashed)) or 'inputs'}")
    if not plan.pins:
        case.did_not_arise("pins: none is declared, so the hashes are only compared between processes")


def _audit_prompt(batch: Batch, sample: Trajectory, expected: list[int] | None) -> None:
    if expected is None:
        raise Unmeasured("there is no independent encoding to compare the prompts' tokens with", "encode=")
    if sample.prompt.tolist() != expected:
        difference = token_difference(sample.prompt.tolist(), expected)
        cause = f"prompt {sample.prompt_id} reached the sampler other than the tokenizer gives it: {difference}"
        for token in set(expected) - set(sample.prompt.tolist()):
            if [own for own in expected if own != token] == sample.prompt.tolist() and token in expected[1:]:
                raise Failed(batch, f"{cause}; an attention mask hides the prompt's token id {token}", FROM_LENGTHS)
        raise Failed(batch, cause, _TOKENIZE, "prompt")


def _audit_worker(
    case: Case, place: Place, start: Start, hashes: dict[str, str], prompts: dict[str, list[int]]
) -> None:
    plan = case.arm.plan
    for what, found in start.inputs.hashes.items():
        with case.check(what):
            _require_pinned(place, what, found, plan.pins.get(what))
            if found != hashes.get(what, found):
                other = "the driver's" if what in plan.inputs.hashes else "the first worker's"
                cause = f"the hash of its {what} ({short(found)}) differs from {other} ({short(hashes[what])})"
                advice = "Give every worker the same files, change nothing during a run, and seed random weights."
                raise Failed(place, cause, advice, what)
    with case.check("prompt"):
        for prompt, tokens in start.inputs.prompt_tokens.items():
            if tokens != prompts[prompt]:
                difference = token_difference(tokens, prompts[prompt])
                cause = f"prompt {prompt} differs from the tokenizer's own ids: {difference}"
                raise Failed(place, cause, _TOKENIZE, "prompt")


def _require_pinned(place: Place, what: str, found: str | None, pin: str | None) -> None:
    if found and pin and found != pin.lower():
        cause = f"the SHA-256 of the {what} is {found}, which differs from the pin {short(pin)}"
        raise Failed(place, cause, "Restore what was pinned, or change the pin if this is what you mean to qualify.")
