"""NeMo-RL's steps: a heading between runs of `=`, then bullets."""

import re

from rlqual.launchlogs.ledger import Block, Record
from rlqual.launchlogs.literals import NUMBER

_BULLET = re.compile(rf" *• ([^:]{{1,100}}): ({NUMBER})(?![\d.])", re.ASCII)
_SECTIONS = {"Training Results": "", "Validation Results": "validation/", "Timing": None}


class _Step(Block):
    sign = "•".encode()[-1:]
    patience = 1 << 62  # all that the workers print stands between the heading and the bullets

    def start(self, line: int, text: str) -> None:
        self.lines.append((line, text))
        self.section: str | None = ""  # None where the bullets are timings
        self.found: dict[str, float] = {}

    def take(self, line: int, text: str) -> bool:
        if bullet := _BULLET.match(text):
            if self.section is not None and line != self.ledger.unfinished_line:
                self.found.setdefault(self.section + bullet[1], float(bullet[2]))
                self.lines.append((line, text))
            return True
        for heading, section in _SECTIONS.items():
            if text.rstrip().endswith(f"{heading}:"):
                self.done = section is None and self.section == "" and bool(self.found)
                self.section = section
                return True
        return False

    def finish(self) -> None:
        self.enter_step("nemo-rl", int(self.opening[1]), (tuple(self.found), tuple(self.found.values())))


RECORDS = [Record(("=== Step ", " Results:", "Timing:"), re.compile(r"=== Step (\d{1,12})(?:/\d+)? ==="), _Step)]
