"""Configs that are printed as Python values: verl's, and NeMo-RL's."""

import re

from rlqual.launchlogs.launch import identify
from rlqual.launchlogs.ledger import Block, Record
from rlqual.launchlogs.literals import NUMBER, STRING, Lines, read_mapping

_CONTINUATION = re.compile(r""" +(?:['"\[{(<]|-?\d|(?:None|True|False|nan|-?inf)\b)|'[^']*'(?:: |[,\]])""")
_KEYWORD = re.compile(r" {13,}\w+=")
_SECTION = re.compile(r"'(?:actor_rollout_ref|algorithm|data|trainer|grpo|policy|checkpointing)': \{|MasterConfig\(")
_VERL_START = "{'actor_rollout_ref': {"
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""")  # its end may be lost
_ONLY_VALUES = re.compile(rf"(?! )(?:{STRING}|{NUMBER}|None|True|False|[{{}}\[\](),: ])++", re.ASCII)


class _Printed(Block):
    depth = 0  # of braces
    indent = ""  # that came without its line

    def start(self, line: int, text: str) -> None:
        text = text[self.opening.start(1) :].rstrip()
        if text.startswith("'"):
            text = "{" + text
        self.add(line, text, text)

    def is_stale(self, line: int) -> bool:
        # Some other dict is not worth reading every line of a long log for.
        promising = len(self.lines) > 20 or _SECTION.search(self.lines[0][1], 0, 100)
        return line - self.lines[-1][0] > (self.patience if promising and not self._may_have_ended else 200)

    @property
    def _is_call(self) -> bool:
        return self.lines[0][1].startswith("MasterConfig(")

    @property
    def _may_have_ended(self) -> bool:
        """Every line but the last ends in a comma, or inside a wrapped string."""
        return self.lines[-1][1].rstrip().endswith(")" if self._is_call else "}")

    def take(self, line: int, text: str) -> bool:
        # pprint writes a line in many pieces, and Ray forwards whatever has arrived as a line of its own.
        if text.isspace():
            self.indent = text
            return True
        if self._completes_line(text):
            first, start = self.lines.pop()
            gap = " " if start.endswith(":") else ""
            self.add(first, start + gap + text, text)
            return True
        if self.indent and _ONLY_VALUES.fullmatch(text):
            text = self.indent + text
        if self._may_have_ended or not (_CONTINUATION.match(text) or (self._is_call and _KEYWORD.match(text))):
            return False
        if text != self.lines[-1][1] or "': " not in text:
            self.add(line, text, text)
        return True

    def add(self, line: int, text: str, new: str) -> None:
        self.lines.append((line, text))
        bare = _STRING.sub("", new)
        self.depth += bare.count("{") - bare.count("}")
        self.indent, self.done = "", self._may_have_ended and self.depth <= 0

    def _completes_line(self, text: str) -> bool:
        start = self.lines[-1][1].rstrip()
        if start.endswith(",") or not _ONLY_VALUES.fullmatch(text):
            return False
        return start.endswith((":", "{", "[", "(")) != text.startswith((":", ",", "}", "]", ")"))

    def finish(self) -> None:
        if not any(_SECTION.search(text) for _, text in self.lines):
            return
        headless = self.lines[0][1].startswith(" ")
        config = read_mapping(_with_verl_start(self.lines) if headless else self.lines)
        if headless:
            config.damaged(f"the start of the config is lost, before line {self.lines[0][0]}")
        framework = identify(config.settings)
        if self._is_call:
            framework = "nemo-rl"
        elif self.lines[0][1].startswith(_VERL_START):
            framework = "verl"
        if framework in ("verl", "nemo-rl", "skyrl"):
            self.ledger.configure(framework, self.writer, config, self.lines)


def _with_verl_start(lines: Lines) -> Lines:
    """Puts back a lost first line, as far as the keys that follow show what it opened."""

    def first_at(column: int) -> str:
        return next((text.split("'")[1] for _, text in lines if text.startswith(" " * column + "'")), "")

    if first_at(1) != "algorithm" or not first_at(len(_VERL_START)):
        return lines
    start = _VERL_START + ("'actor': {" if first_at(len(_VERL_START)) == "hybrid_engine" else "")
    return [(lines[0][0], start + "'': "), *lines]  # an entry without a value, which yields no setting


RECORDS = [
    Record(("': {'",), re.compile(r"^ ?(\{'\w+': \{')"), _Printed),
    Record(("{'actor_rollout_ref'",), re.compile(r"(?<!: )(\{'actor_rollout_ref'(?:: \{|:? ?$))"), _Printed),
    Record(("': {'",), re.compile(r"^('actor_rollout_ref': \{')"), _Printed),
    Record(("MasterConfig(",), re.compile(r"^(?:Final config: *)?(MasterConfig\(\w+=)"), _Printed),
    # The rest of a config whose first lines are lost.
    Record((") '", "\n'"), re.compile(r"^( {12,}'\w+': )"), _Printed),
]
