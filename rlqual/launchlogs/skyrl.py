"""SkyRL's records: a config in YAML, and each step as a printed dict."""

import re

from rlqual.launchlogs import metrics
from rlqual.launchlogs.launch import identify
from rlqual.launchlogs.ledger import Block, Record, fact
from rlqual.launchlogs.literals import indent_of
from rlqual.launchlogs.plain_yaml import read_yaml

_HEADER = r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[.,\d]{0,7}) \| [A-Z]+ *\| (\S+) - "
_INFO = _HEADER.replace("[A-Z]+", "INFO")
_CUES = (re.compile(rb"\|INFO\|.{0,200}?-(?:Sp|[a-z_]\w*|):"),)  # the sketch of a message "Step N:" or "key:"
_ANY_RECORD = re.compile(_HEADER)
_TOP_LEVEL = re.compile(r"(?!(?:WARNING|INFO|ERROR|\w+(?:Warning|Error)):|wandb: \w)[\w.\-]+:(?: |$)|- ")
_ENTRY = re.compile(r""" *(?:- |[\w.\-/'"]+:(?: |$))""")
_WHOLE_ENTRY = re.compile(r" *[^\s:]+: [^!&].*")
_FOLDS_AFTER = 80
_QUOTE_OPENS = re.compile(r""" *(?:- )*(?:[^\s'"]+: )?(['"])""")
_QUOTE_CLOSES = {"'": re.compile(r"(?:[^']|'')*+'"), '"': re.compile(r'(?:[^"\\]|\\.)*+"')}


class _Yaml(Block):
    quote = ""  # of a string that runs over several lines, blank ones among them
    in_noise = False

    def start(self, line: int, text: str) -> None:
        self.time, self.module, first_key = self.opening.groups()
        self.lines.append((line, first_key.rstrip()))

    def take(self, line: int, text: str) -> bool:
        last = line == self.ledger.unfinished_line  # so it may be cut short, even to a blank
        self.done = bool(_ANY_RECORD.search(text, 0, 400)) or not (last or self.quote or text.strip())
        if self.done or last or self._is_noise(text):
            return False
        self.lines.append((line, text))
        start = 0
        if not self.quote and (opened := _QUOTE_OPENS.match(text)):
            self.quote, start = opened[1], opened.end()
        if self.quote and _QUOTE_CLOSES[self.quote].match(text, start):
            self.quote = ""
        return True

    def _is_noise(self, text: str) -> bool:
        """The same process's warnings can land inside the record, with indented lines of source after them."""
        if text.startswith(" "):
            previous = self.lines[-1][1]
            folded = (self.quote or len(previous) > _FOLDS_AFTER) and indent_of(text) >= max(indent_of(previous), 3)
            self.in_noise = self.in_noise and not (folded or _ENTRY.match(text))
        elif text:
            self.in_noise = not _TOP_LEVEL.match(text)
            self.quote = self.quote if self.in_noise else ""
        return self.in_noise and bool(text)

    def finish(self) -> None:
        if len(self.lines) == 1 and (self.done or self.lines[0][1] != "data:"):
            return
        config = read_yaml(self.lines)
        from_entrypoint = "entrypoints" in self.module and self.lines[0][1] == "data:"
        has_section = any(key.startswith(("trainer.", "generator.")) for key in config.settings)
        if identify(config.settings) != "skyrl" and not from_entrypoint and not has_section:
            return
        if not self.done or identify(config.settings) != "skyrl":
            last_line, last_text = self.lines[-1]
            config.damaged(f"the config is cut off after line {last_line}")
            if len(last_text) > _FOLDS_AFTER or not _WHOLE_ENTRY.fullmatch(last_text):
                # It ends in a section, a list or a folded string, which may have gone on.
                config.settings = dict(list(config.settings.items())[:-1])
        self.ledger.configure("skyrl", self.writer, config, self.lines).started = self.time


class _Step(Block):
    patience = 1_000

    def start(self, line: int, text: str) -> None:
        self.number = int(self.opening[3])
        self.lines.append((line, self.opening[4] or ""))
        self.done = text.rstrip().endswith("}")

    def take(self, line: int, text: str) -> bool:
        if taken := text.startswith(("{'", " ")) and "': " in text:
            self.lines.append((line, text))
            self.done = text.rstrip().endswith("}")
        return taken

    def finish(self) -> None:
        self.enter_step("skyrl", self.number, metrics.from_dict("\n".join([text for _, text in self.lines if text])))


RECORDS = [
    Record(_CUES, re.compile(_INFO + r"Step (\d{1,12}): *(\{.*)?$"), _Step),
    Record(_CUES, re.compile(_INFO + r"([a-z_]\w*:(?: .*)?)$"), _Yaml),
    fact("Length of train_dataloader: ", "train_dataloader_length"),
    fact("Number of steps per epoch: ", "steps_per_epoch"),
]
