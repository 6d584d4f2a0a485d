"""slime and its forks Miles and vime: Megatron's table of arguments, and a dict for each step and rollout."""

import re

from rlqual.launchlogs import metrics
from rlqual.launchlogs.launch import SLIME_FAMILY, Config, Launch, identify, slime_fork
from rlqual.launchlogs.ledger import Block, Ledger, Record
from rlqual.launchlogs.literals import value_or_text
from rlqual.launchlogs.stream import Writer

_ROW = re.compile(r"  (\w+) \.+(?: (.*))?$|  (\w{48,}) {1,2}(.*)$")
_END = re.compile(r"-{3,} end of arguments -{3}")
# Without its heading, as people paste it, a record is told by its first name.
_STEP = re.compile(
    r"(?:\[(?P<stamp>[^\[\]]{1,200})\] (?P<place>[\w.]+:\d+) - "
    r"|^(?=[\w-]+ \d+: \{'(?:train|rollout|perf|eval|passrate)/))"
    r"(?P<kind>step|critic-step|rollout|perf|eval|passrate) (?P<number>\d{1,12}): (?P<metrics>\{'.*)"
)
_NO_CRITIC = "the critic's steps (`critic-step N`) are left out"
_MILES_STAMP = re.compile(r":\d\d[.,]\d{3} \S")


class _Table(Block):
    def take(self, line: int, text: str) -> bool:
        self.done = bool(_END.match(text))
        taken = self.done or bool(_ROW.match(text))
        if self.done or (taken and line != self.ledger.unfinished_line):
            self.lines.append((line, text))
        return taken

    def finish(self) -> None:
        config = Config()
        for line, text in self.lines:
            if row := _ROW.match(text):
                config.put(row[1] or row[3], value_or_text((row[2] or row[4] or "").rstrip()), line)
        if _ROW.match(self.lines[0][1]):
            config.damaged(f"the start of the table is lost, before line {self.lines[0][0]}")
        if not self.done:
            config.damaged(f"the table is cut off after line {self.lines[-1][0]}")
        if identify(config.settings) not in SLIME_FAMILY:
            # Megatron prints this table under other frameworks too.
            others = any(launch.framework not in SLIME_FAMILY for launch in self.ledger.launches[-1:])
            if others or _ROW.match(self.lines[0][1]):
                return
        self.ledger.configure(slime_fork(config.settings), self.writer, config, self.lines)


def _step(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    for other in [other for other, block in ledger.blocks.items() if isinstance(block, _Table)]:
        ledger.close(other)
    # The driver prints the table and its actors print the steps, so an actor belongs to the latest table.
    launch = ledger.of(writer) or (ledger.launches[-1] if ledger.launches else None)
    if launch is None or launch.framework not in SLIME_FAMILY or ledger.preludes.awaits(launch):
        launch = ledger.owner("slime", writer, line)
    if launch.framework == "slime" and _MILES_STAMP.search(found["stamp"] or ""):
        launch.framework = "miles"
    launch.started = launch.started or found["stamp"]
    if found["kind"] == "critic-step":
        if _NO_CRITIC not in launch.notes:
            launch.notes.append(_NO_CRITIC)
        return
    number, printed = int(found["number"]), metrics.from_dict(found["metrics"])
    if found["kind"] == "step" and launch.steps.is_echo(found["place"], number, printed):
        return
    ledger.step(launch, number, line, printed, rollout=found["kind"] != "step" and not _one_step_per_rollout(launch))


def _one_step_per_rollout(launch: Launch) -> bool:
    keys = ("rollout_batch_size", "n_samples_per_prompt", "global_batch_size")
    sizes = [launch.config[key].value for key in keys if key in launch.config]
    return len(sizes) == 3 and all(type(size) is int for size in sizes) and sizes[0] * sizes[1] == sizes[2]


RECORDS = [
    Record(("--- arguments ---",), re.compile(r"--- arguments ---"), _Table),
    Record(("." * 16,), re.compile(r"^  \w+ \.{16,} "), _Table),  # the rest of a table whose start is lost
    Record((": {'",), _STEP, _step),
]
