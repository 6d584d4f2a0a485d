"""One pass over the sources' rows."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace

from rlqual.errors import InputError
from rlqual.packets import repeats
from rlqual.packets.candidates import as_candidate, as_record, doubt_spreadsheet_row
from rlqual.packets.cells import as_text
from rlqual.packets.columns import Columns, Wanted, choose_columns, choose_system
from rlqual.packets.selection import Candidate
from rlqual.packets.sources import Source
from rlqual.packets.values import BadRow, DoubtfulRow

_PROGRESS_EVERY_ROWS = 50_000
_MOST_NAMED = 20


@dataclass
class Reading:
    wanted: Wanted
    system: str | None
    progress: Callable[[int], None]
    disputed: Collection[int] = ()
    """Prompts to leave out, by `repeats.key`."""
    columns: Columns | None = None
    rows: int = 0
    left_out: int = 0
    named: list[str] = field(default_factory=list)

    def feed(self, sources: list[Source], take: Callable[[Candidate], None]) -> None:
        for source in sources:
            for position, record in source.read():
                try:
                    if candidate := self._candidate(record, source.typed):
                        take(candidate)
                except DoubtfulRow as doubt:
                    self.left_out += 1
                    if len(self.named) < _MOST_NAMED:
                        self.named.append(f"{source.name}, {source.unit} {position} is left out: {doubt}.")
                except BadRow as error:
                    problem = str(error) if str(error).endswith("?") else f"{error}."
                    raise InputError(f"{source.name}, {source.unit} {position}: {problem}") from None

    def warnings(self) -> Iterator[str]:
        yield from self.named
        if self.left_out > len(self.named):
            yield f"{self.left_out - len(self.named):,} more rows are left out."
        if self.system is not None and self.columns and self.columns.system:
            yield f"--system takes the place of the field `{self.columns.system}`."

    def _candidate(self, value: object, typed: bool) -> Candidate | None:
        if not (record := as_record(value)):
            return None
        self.columns = self.columns or choose_columns(record, self.wanted)
        if self.columns.system is None and (system := choose_system(record, self.columns, self.wanted)):
            self.columns = replace(self.columns, system=system)  # the first rows may lack it
        if not typed:
            doubt_spreadsheet_row(record, self.columns)
        candidate = as_candidate(record, self.columns, self.system)
        if self.disputed and repeats.key(candidate) in self.disputed:
            raise DoubtfulRow(
                f"the prompt {as_text(candidate.prompt)[-40:]!r} has the answer {as_text(candidate.answer)[-20:]!r} "
                "here, and another in another row. Keep one"
            )
        self.rows += 1
        if self.rows % _PROGRESS_EVERY_ROWS == 0:
            self.progress(self.rows)
        return candidate
