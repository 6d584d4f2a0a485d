"""The part of data-ledger that follows the declared order of prompts through the epochs."""

from collections import Counter
from dataclasses import replace

from rlqual.evidence.declaration import DeclaredData
from rlqual.evidence.views import Batch, Timeline
from rlqual.gates.case import Case, Failed, Unmeasured
from rlqual.gates.divergence.samples import prompts_of
from rlqual.gates.phrases import some

_COINCIDENCE = 1e-7  # that a fair shuffle repeats an order
_CURSOR = "Check how the data cursor advances, above all at the end of an epoch."


def check_order(case: Case, timeline: Timeline) -> None:
    data, batches = case.declared.data, timeline.batches
    drawn = [prompt for batch in batches for prompt in prompts_of(batch)]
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
        prompts, size = prompts_of(batch), self.data.prompts_per_rollout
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
            cause = (
                f"prompt {prompt} comes where the declared order has {self.rows[position]} (epoch {epoch}, row "
                f"{position + 1})"
            )
            raise Failed(batch, cause, _CURSOR, "order")
        if not self.left[prompt]:
            waiting = some(+self.left)
            raise Failed(
                batch, f"prompt {prompt} comes again in epoch {epoch}, before {waiting} came at all", _CURSOR, "order"
            )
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
            following = [prompt for later in self.batches if later.index > batch.index for prompt in prompts_of(later)]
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
            earlier = {"the stored order": self.rows} | {
                f"the order of epoch {n}": o for n, o in enumerate(self.orders[: epoch - 1], 1)
            }
            for name, other in earlier.items():
                if order == other[: len(order)]:
                    cause = f"shuffling is declared, but epoch {epoch} replays {name}"
                    raise Failed(
                        batch, cause, "Shuffle anew in each epoch, from a generator that is checkpointed.", "order"
                    )
