"""data-ledger: the declared prompts in their order, sampled independently and trained on as often as declared."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import combinations

import numpy as np

from rlqual.evidence import Batch, Step, Timeline, Trajectory, WorkerEvidence, joined
from rlqual.evidence.declaration import DeclaredData
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.chain.signal import is_mixed
from rlqual.gates.objective import trainable_tokens
from rlqual.gates.phrases import some

_IMPOSSIBLE = -30.0  # the log-probability of a coincidence that chance does not explain
_OWN_STREAMS = "Seed each sample's stream by its place in the whole batch, or each worker's by its rank."
_COINCIDENCE = 1e-7  # that a fair shuffle repeats an order
_CURSOR = "Check how the data cursor advances, above all at the end of an epoch."


def data_ledger(case: Case) -> None:
    if not case.continuous.batches:
        raise Unmeasured("no rollout was recorded")
    for timeline in case.arm.timelines:
        streams: dict[int, tuple[int, int]] = {}
        for batch in timeline.batches:
            with case.check("groups"):
                _check_groups(case, batch)
            with case.check("streams"):
                _check_streams(batch, streams)
                _check_coincidences(batch)
        with case.check("pairing"):
            _check_pairing(timeline)
        with case.check("order"):
            _check_order(case, timeline)
        with case.check("use"):
            _check_use(case, timeline)
    with case.check("order"):
        _check_restart(case)
    _check_generators(case)


def _check_generators(case: Case) -> None:
    """Where samples have no seeds of their own, the generators that the run draws from show if workers share one."""
    workers = case.arm.continuous.workers
    seeded = {sample.stream is not None for _, batch in case.all_batches() for sample in batch.samples}
    if len(seeded) > 1:
        raise Unmeasured("only some samples name their random stream")
    if len(workers) == 1:
        case.did_not_arise("several workers")
    if len(workers) == 1 or True in seeded:
        return
    in_use = {own.rank: _generators_in_use(own) for own in workers if any(own.trajectories.values())}
    if len(in_use) > 1 and not all(in_use.values()):
        raise Unmeasured("the workers' random streams were not recorded, so they may share one", "state=")
    for (rank, one), (other_rank, other) in combinations(in_use.items(), 2):
        if one == other:
            shared = f"Workers {rank} and {other_rank} start from the same random state, so their draws are correlated."
            case.warn("sampling", f"{shared} {_OWN_STREAMS}")
            return


def _generators_in_use(worker: WorkerEvidence) -> dict[str, str]:
    """As they were at the start."""
    states = [update.state.parts for update in worker.updates.values() if update.state]
    first = worker.start.state.parts if worker.start else {}
    generators = {name: value for name, value in first.items() if name.startswith("rng") or "sha256:" in value}
    return {name: value for name, value in generators.items() if any(state.get(name) != value for state in states)}


def _check_groups(case: Case, batch: Batch) -> None:
    repeated = [sample for sample, times in Counter(sample.id for sample in batch.samples).items() if times > 1]
    if repeated:
        raise Failed(batch, f"sample {some(repeated)} was drawn more than once", "Give each worker its own share.")
    size = case.declared.sampling.samples_per_prompt
    case.cover("groups", recorded=len(batch.groups))
    if size is None:
        case.infer("sampling.samples_per_prompt", max(map(len, batch.groups.values()), default=0))
    for number, group in batch.groups.items():
        prompts = list(dict.fromkeys(sample.prompt_id for sample in group))
        if len(prompts) > 1:
            cause = f"group {number} holds several prompts ({some(prompts)})"
            raise Failed(batch, cause, "Repeat each prompt in place (a, a, b, b), or group by prompt id.")
        if size is not None and len(group) != size:
            cause = f"group {number} (prompt {prompts[0]}) has {len(group)} samples, and {size} are declared"
            raise Failed(batch, cause, "Check that no sample is lost when the batch is divided among workers.")
        case.count("groups")
        case.cover("groups", compared=1)


def _check_streams(batch: Batch, streams: dict[int, tuple[int, int]]) -> None:
    for rank, samples in enumerate(batch.samples_by_rank):
        for sample in samples:
            if sample.stream in streams:
                rollout, other_rank = streams[sample.stream]
                cause = f"sample {sample.id} uses a random stream that rollout {rollout} already used"
                if rollout == batch.index and other_rank != rank:
                    workers = f"workers {other_rank} and {rank}"
                    cause = f"{workers} share a sampling stream, so they produce identical rollouts"
                raise Failed(batch, cause, _OWN_STREAMS)
            if sample.stream is not None:
                streams[sample.stream] = batch.index, rank


def _check_coincidences(batch: Batch) -> None:
    """Two workers' n-th samples of one prompt may agree, but not so often that chance is ruled out."""
    drawn: list[dict[tuple[str, int], Trajectory]] = []
    for samples in batch.samples_by_rank:
        by_prompt = defaultdict(list)
        for sample in samples:
            by_prompt[sample.prompt_id].append(sample)
        drawn.append({(prompt, n): sample for prompt, own in by_prompt.items() for n, sample in enumerate(own)})
    for (rank, one), (other_rank, other) in combinations(enumerate(drawn), 2):
        shared = [key for key in one if key in other]
        if shared and all(np.array_equal(one[key].completion, other[key].completion) for key in shared):
            # Each match has at most the chance of a completion's own probability, or 1/k if k others were seen.
            varied = len({(key[0], one[key].completion.tobytes()) for key in shared}) - len({key[0] for key in shared})
            if joined(one[key].logprobs for key in shared).sum() < _IMPOSSIBLE or varied >= 10:
                workers = f"workers {rank} and {other_rank}"
                cause = f"{workers} produced identical rollouts in all {len(shared)} paired samples"
                raise Failed(batch, cause, _OWN_STREAMS)


def _check_pairing(timeline: Timeline) -> None:
    known = {sample.prompt.tobytes(): sample.prompt_id for batch in timeline.batches for sample in batch.samples}
    for step in timeline.steps:
        for segment in step.segments:
            sample = timeline.sample_of(segment)
            if sample is None or np.array_equal(segment.tokens[: sample.prompt_length], sample.prompt):
                continue
            trained = known.get(segment.tokens[: len(segment.tokens) - len(sample.completion)].tobytes())
            if trained not in (None, sample.prompt_id):
                raise Failed(
                    step,
                    f"the trained prompt differs from the sampled prompt: sample {sample.id} was drawn for prompt "
                    f"{sample.prompt_id}, and is trained under prompt {trained}",
                    "Carry each prompt's tokens along with its completion; do not look them up again by index.",
                )


def _check_use(case: Case, timeline: Timeline) -> None:
    data, uses = case.declared.data, Counter[tuple[int, int]]()
    advice = "Check how a rollout batch is divided into updates, workers and micro-batches."
    served: list[tuple[Step, set[int]]] = []
    for step in timeline.steps:
        served.append((step, step.rollouts))
        for segment in step.segments:
            key, which = (segment.rollout, segment.sample), f"sample {segment.sample} of rollout {segment.rollout}"
            uses[key] += 1
            if timeline.sample_of(segment) is None:
                raise Failed(step, f"it trains on {which}, which was not drawn", advice)
            if uses[key] > data.passes:
                raise Failed(step, f"{which} is trained on {uses[key]} times; declared is {data.passes}", advice)
    for batch in timeline.batches:
        later = [(step, rollouts) for step, rollouts in served if step.index > batch.after_update]
        own = [step for step, rollouts in later if batch.index in rollouts]
        passed_over = any(rollout > batch.index for _, rollouts in later for rollout in rollouts)
        if len(own) < data.updates_per_rollout and not passed_over:
            continue
        groups = _kept_groups(case, batch, {sample for rollout, sample in +uses if rollout == batch.index})
        due = (sample for group in groups for sample in group if sample.finish != "abort")
        due = (sample for sample in due if not (sample.error or sample.is_spare))
        due = (sample for sample in due if trainable_tokens(sample, case.declared))
        if unused := [sample.id for sample in due if uses[batch.index, sample.id] < data.passes]:
            share = f"{len(unused)} of its {len(batch.samples)} samples"
            cause = f"{share} are trained on less often than declared ({some(unused)})"
            mismatch = Failed(own[-1] if own else batch, cause, advice)
            # With no stop token declared, nothing tells which samples were left out as truncated.
            may_mask = case.declared.objective.mask_truncated or case.declared.omits("objective.mask_truncated")
            raise case.unless_left_out(mismatch, "sampling.stop_tokens") if may_mask else mismatch


def _kept_groups(case: Case, batch: Batch, trained: set[int]) -> list[list[Trajectory]]:
    """Those that the filter of dynamic sampling lets through, on the reward that it is declared to read."""
    data, groups = case.declared.data, batch.groups
    if not data.drops_flat_groups:
        return list(groups.values())
    if data.filter_on == "raw_reward" and any(
        one.raw_reward is None and one.reward is not None for one in batch.samples
    ):
        raise Unmeasured("the filter reads the reward before shaping, which was not recorded", "raw_rewards=")
    raw = data.filter_on == "raw_reward"
    flat = [number for number, group in groups.items() if not is_mixed(group, before_shaping=raw)]
    kept = [number for number in flat if any(one.id in trained and one.advantage for one in groups[number])]
    if kept and raw:
        cause = (
            f"the filter keeps the groups {some(kept)}, whose rewards are equal before shaping (all "
            f"{groups[kept[0]][0].raw_reward:g} in the first): only the shaping tells their samples apart"
        )
        raise Failed(batch, cause, "Filter on the reward before shaping, as `data.filter_on` says.")
    unshaped = (group for number, group in groups.items() if number not in flat and group[0].raw_reward is not None)
    if case.declared.omits("data.filter_on") and not all(is_mixed(group, before_shaping=True) for group in unshaped):
        case.warn("data", "The filter keeps groups that only the shaping tells apart. Declare `data.filter_on`.")
    return [group for number, group in groups.items() if number not in flat]


def _check_restart(case: Case) -> None:
    ours, theirs = ([(batch, batch.prompt_ids) for batch in way.batches] for way in case.arm.timelines)
    if case.declared.data.drops_flat_groups:  # luck decides where in the stream of prompts a rollout ends
        ours, theirs = ([(batch, [one]) for batch, prompts in way for one in prompts] for way in (ours, theirs))
    for (_, due), (again, drawn) in zip(ours, theirs, strict=False):
        if due != drawn:
            if again.phase != "resume":
                raise Unmeasured(
                    "the order of prompts differs from launch to launch, so it cannot be followed across the restart; "
                    "seed the shuffle"
                )
            cause = f"after the restart it draws {some(drawn)} in place of {some(due)}"
            raise Failed(again, cause, "Save and restore the data cursor and the shuffling generator.", "restart")
    if not case.arm.resume.batches:
        case.did_not_arise("the order across the restart")


def _check_order(case: Case, timeline: Timeline) -> None:
    data, batches = case.declared.data, timeline.batches
    drawn = [prompt for batch in batches for prompt in batch.prompt_ids]
    case.cover("prompts in their order", recorded=len(drawn))
    if not data.prompt_ids:
        raise Unmeasured("the training rows are not known, so neither is their order", "rows=")
    if not drawn:
        return
    rows = data.prompt_ids
    for start in (worker.start for phase in timeline.phases for worker in phase.workers[:1] if worker.start):
        rows = rows + list((Counter(start.declared.data.prompt_ids) - Counter(rows)).elements())  # saved as drawn
    size = data.prompts_per_rollout
    endings = ("wrap", "drop", "short") if case.declared.omits("data.epoch_end") else (data.epoch_end,)
    mismatches = []
    for ending in endings:
        batch_size = size or (len(batches[0].groups) if ending == "drop" else None)
        epochs = _Epochs(rows, replace(data, epoch_end=ending, prompts_per_rollout=batch_size), batches)
        try:
            for batch in batches:
                epochs.consume(batch)
            break
        except Failed as mismatch:
            mismatches.append(mismatch)
    else:  # with no order declared, a loop may draw its prompts with replacement
        raise case.unless_left_out(mismatches[0], "data.shuffle") if mismatches[0].topic == "order" else mismatches[0]
    if mismatches:
        case.infer("data.epoch_end", ending)
    if data.shuffle is None:
        case.infer("data.shuffle", epochs.orders[0] != data.prompt_ids[: len(epochs.orders[0])])
    if size is None:
        case.infer("data.prompts_per_rollout", len(batches[0].groups))
    case.cover("prompts in their order", compared=len(drawn))
    case.measured["epochs"] = max(case.measured.get("epochs", 0), len(epochs.orders))
    if case.measured["epochs"] == 1:
        case.did_not_arise("an epoch wrap")


class _Epochs:
    def __init__(self, rows: list[str], data: DeclaredData, batches: list[Batch]) -> None:
        self.rows, self.data, self.batches = rows, data, batches
        self.orders: list[list[str]] = [[]]
        self.left = Counter(rows)

    def consume(self, batch: Batch) -> None:
        prompts, size = batch.prompt_ids, self.data.prompts_per_rollout
        if size and self.data.epoch_end == "drop" and self._remaining < size:
            self._next_epoch()
        if size and self.data.epoch_end == "short":
            size = min(size, self._remaining or len(self.rows))
        if size and len(prompts) != size:
            raise Failed(batch, self._wrong_size(batch, len(prompts), size), _CURSOR)
        for prompt in prompts:
            if not self._remaining:
                self._next_epoch()
            self._take(batch, prompt)
        self._require_shuffled(batch)

    @property
    def _remaining(self) -> int:
        return len(self.rows) - len(self.orders[-1])

    def _next_epoch(self) -> None:
        self.orders.append([])
        self.left = Counter(self.rows)

    def _take(self, batch: Batch, prompt: str) -> None:
        epoch, position = len(self.orders), len(self.orders[-1])
        if prompt not in self.left:
            raise Failed(batch, f"prompt {prompt} is not among the training rows", "Train on the declared rows only.")
        if self.data.shuffle is False and prompt != self.rows[position]:
            row = f"epoch {epoch}, row {position + 1}"
            cause = f"prompt {prompt} comes where the declared order has {self.rows[position]} ({row})"
            raise Failed(batch, cause, _CURSOR, "order")
        if not self.left[prompt]:
            waiting = some(+self.left)
            cause = f"prompt {prompt} comes again in epoch {epoch}, before {waiting} came at all"
            raise Failed(batch, cause, _CURSOR, "order")
        self.left[prompt] -= 1
        self.orders[-1].append(prompt)

    def _wrong_size(self, batch: Batch, found: int, size: int) -> str:
        cause = f"the batch has {found} prompts for the declared {size}"
        if found > size or not 0 < self._remaining < size:
            return cause
        position = len(self.orders[-1])
        if self.data.shuffle is False:
            missing = some(self.rows[(position + n) % len(self.rows)] for n in range(found, size))
        else:  # which they are shows only in what the next epoch then lacks
            following = [prompt for later in self.batches if later.index > batch.index for prompt in later.prompt_ids]
            absent = Counter(self.rows) - Counter(following[: len(self.rows) - (size - found)])
            missing = f"{size - found} of {some(absent)}" if absent.total() > size - found else some(absent)
        return f"a short batch at the epoch wrap: {cause}; missing: {missing}"

    def _chance_of(self, order: list[str]) -> float:
        """That a fair shuffle begins so. Equal rows make it likelier."""
        chance, left = 1.0, Counter(self.rows)
        for taken, prompt in enumerate(order):
            chance *= left[prompt] / (len(self.rows) - taken)
            left[prompt] -= 1
        return chance

    def _require_shuffled(self, batch: Batch) -> None:
        if not self.data.shuffle:
            return
        for epoch, order in list(enumerate(self.orders, 1))[-2:]:
            if self._chance_of(order) > _COINCIDENCE:
                continue
            earlier = {f"the order of epoch {n}": past for n, past in enumerate(self.orders[: epoch - 1], 1)}
            for name, other in {"the stored order": self.rows, **earlier}.items():
                if order == other[: len(order)]:
                    cause = f"shuffling is declared, but epoch {epoch} replays {name}"
                    advice = "Shuffle anew in each epoch, from a generator that is checkpointed."
                    raise Failed(batch, cause, advice, "order")
