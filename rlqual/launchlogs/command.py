"""Launch commands, pasted or traced by the shell, and never run. What they ask for may not be what ran."""

import re
from collections.abc import Iterator
from typing import Any

from rlqual.launchlogs.launch import SLIME_FAMILY, Config, Launch, Origin, identify
from rlqual.launchlogs.ledger import Block, Command, Ledger, Record
from rlqual.launchlogs.literals import Lines, value_or_text
from rlqual.launchlogs.plain_yaml import flow_value, scalar
from rlqual.launchlogs.stream import Writer

_QUOTED = r"""'([^']*+)'|"((?:[^"\\]|\\.)*+)"|\\(.)"""
_WORD = re.compile(rf"""(?:{_QUOTED}|\$\([^()]*+(?:\([^()]*+\)[^()]*+)?\)|[^\s'"\\;])++|;""")
_QUOTING = re.compile(_QUOTED)
_LINE_BREAK = re.compile(r"(?<=\s)\\(?=\s)|\\$")  # in mid-line where the paste lost its newlines
_ENDS_COMMAND = re.compile(r"\d?>|&|\||;")
_ARRAY = re.compile(r"\$\{(\w+)\[[@*]\]\}")
_IN_ARRAY = re.compile(r"""\s|$|[-+#)'"$]|[\w.]+=(?!\()""")
_MOST_ARRAYS, _MOST_WORDS = 32, 300

_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w\-]*(?:\.[\w\-/@]+)+|[a-z_][a-z_\d]*)=(.*)", re.DOTALL)
_MORE = re.compile(r"""\s*['"]?\+{0,2}[a-z_]\w*\.[\w.]+=""")
_VARIABLE = re.compile(r"\$[\w{(@*]|`.*`")
_PROMPT = re.compile(r"^> (?=\s*(?:--|['\"]?\+{0,2}[a-z_]\w*\.[\w.]+=|\"?\$@))")  # the terminal's, on a continued line
_NEXT_OVERRIDE = re.compile(r" (?=\+{0,2}[a-z_]\w*\.[\w.]+=)")
_PROGRAM = re.compile(r"(?:^|\s)-m +[\w.]+|\.(?:py|sh)(?=\s)")
_NAMES_PROGRAM = r"python.{0,99} -m |-m [a-z_]\w{0,98}\.|\.py (?!in |line )|\.sh .{0,299}?(?:\.\w{1,99}=|--|\\\s*$)"
_SKETCHED = (rb"pyh.{0,99}-m", rb"-m\w{0,99}\.", rb"\.h.{0,301}(?:\.\w{0,99}=|--)")  # the same, as the sieve sees it
_CUES: tuple[str | re.Pattern[bytes], ...] = (".py ", "\\\n", *(re.compile(cue) for cue in _SKETCHED))
_LAUNCHER = (
    rf"^(?!\s*#)(?=.{{0,4000}}?(?:{_NAMES_PROGRAM}))"
    r"(?:.{0,4000}?(?:\b(?:python[\d.]*|torchrun|uv run|accelerate launch|bash|sh)|PYTHON\w*\}?\"?) "
    # The launcher is on an earlier line, or the script is its own.
    r"|\s*+-m |[\s$+]*+\S{1,300}\.(?:py|sh) +(?:\\|--\w|\+{0,2}[a-z_]\w*\.[\w.]+=))"
)
_MODULES = {"skyrl": "skyrl", "verl.": "verl", "main_ppo": "verl", "run_grpo": "nemo-rl"}


def split_words(lines: Lines) -> Iterator[tuple[int, str]]:
    """Without their quotes, up to the end of the first command."""
    for line, text in lines:
        for word in _WORD.finditer(_LINE_BREAK.sub("", text.rstrip())):
            if _ENDS_COMMAND.match(word[0]):
                return
            if word[0].startswith("#"):
                break
            shown = word[0].rstrip("`") if word[0].count("`") % 2 else word[0]  # the end of Markdown's code
            yield line, _QUOTING.sub(lambda part: part[1] or part[2] or part[3] or "", shown)


def with_arrays(words: Iterator[tuple[int, str]], arrays: dict[str, Lines]) -> Iterator[tuple[int, str]]:
    unused = dict(arrays)
    for line, word in words:
        named = _ARRAY.fullmatch(word)
        yield from unused.pop(named[1]) if named and named[1] in unused else [(line, word)]


class _Array(Block):
    patience = 20

    def start(self, line: int, text: str) -> None:
        _, self.name, appends = self.opening.groups()
        earlier = self.ledger.preludes.arrays.pop(self.name, [])
        self.earlier = earlier if appends else []
        self.add(line, text[self.opening.end() :])

    def take(self, line: int, text: str) -> bool:
        if taken := bool(_IN_ARRAY.match(text)):
            self.add(line, text)
        else:
            self.done, self.name = True, ""  # its end is lost
        return taken

    def add(self, line: int, text: str) -> None:
        code = f" {text}".partition(" #")[0].rstrip()
        self.done = code.endswith(")") and code.count(")") > code.count("(")
        self.lines.append((line, code[:-1] if self.done else text))

    def finish(self) -> None:
        arrays = self.ledger.preludes.arrays
        if self.done and self.name and len(words := [*self.earlier, *split_words(self.lines)]) <= _MOST_WORDS:
            arrays[self.name] = words
            if len(arrays) > _MOST_ARRAYS:
                del arrays[next(iter(arrays))]


def _array(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    before, name, appends = found.groups()
    # Anywhere but at the start of a line it may be in a branch that did not run, so the array is unknown from here on.
    if before:
        ledger.preludes.arrays.pop(name, None)
    elif name in ledger.preludes.arrays or not appends:
        _Array(ledger, writer, line, found)


class _Command(Block):
    patience = 20
    is_prelude = True

    def take(self, line: int, text: str) -> bool:
        text = _PROMPT.sub("", text)
        continued = self.lines[-1][1].rstrip().endswith("\\")
        if continued and (not text.strip() or text.lstrip().startswith("#")):
            return True
        self.done = not (continued or _MORE.match(text))
        if not self.done:
            self.lines.append((line, text))
        return not self.done

    def finish(self) -> None:
        first = self.lines[0][1]
        program = _PROGRAM.search(first)
        wrapper = bool(program and program[0] == ".sh")
        arguments = [(self.lines[0][0], first[program.end() if program else 0 :]), *self.lines[1:]]
        words = list(with_arrays(split_words(arguments), self.ledger.preludes.arrays))
        if wrapper:  # it passes on `$@` unquoted, so one quoted argument may hold several overrides
            words = [(line, part) for line, word in words for part in _NEXT_OVERRIDE.split(word)]
        config = _overrides(words)
        named = (name for mark, name in _MODULES.items() if program and mark in first[: program.end()])
        framework = identify(config.settings) or next(named, None)
        if framework not in ("verl", "skyrl", "nemo-rl") or not any("." in key for key in config.settings):
            config = _flags(words)
            framework = identify(config.settings)
            if framework not in (*SLIME_FAMILY, "trl"):
                return
        launch = self._enter(framework, config, first.startswith("+"), wrapper)
        launch.framework, launch.source, launch.config = framework, "command", config.settings
        launch.last_line, launch.notes = self.lines[-1][0], []
        if any(_VARIABLE.match(word) for _, word in words):
            launch.notes.append("the command passes on arguments that the log does not show, and they may override it")
        if launch.last_line == self.ledger.unfinished_line:
            launch.notes.append(f"line {launch.last_line} has no end, so its last value may be cut short")

    def _enter(self, framework: str, config: Config, traced: bool, wrapper: bool) -> Launch:
        """A script, its wrapper and the shell's trace of it are one launch, and the last is nearest to what ran."""
        preludes = self.ledger.preludes
        answered = any(block.lines[0][0] < self.lines[0][0] for block in self.ledger.blocks.values())
        earlier = None if answered else preludes.idle_command()
        values = {key: setting.value for key, setting in config.settings.items()}
        same = earlier and {key: setting.value for key, setting in earlier.launch.config.items()} == values
        if earlier and (same or earlier.wrapper or (traced and not earlier.traced)):
            launch = preludes.commands.pop().launch
        else:
            launch = self.ledger.add(framework, self.lines[0][0])
        preludes.commands.append(Command(launch, traced, wrapper))
        return launch


def _overrides(words: list[tuple[int, str]]) -> Config:
    """Hydra's `a.b=value`. The last one wins."""
    config = Config()
    for line, word in words:
        if override := _OVERRIDE.fullmatch(word):
            _declare(config, override[1], override[2], line)
        elif word.startswith("~"):
            config.settings.pop(word[1:].partition("=")[0], None)
    return config


def _flags(words: list[tuple[int, str]]) -> Config:
    """argparse's `--some-name value`."""
    given: dict[str, tuple[int, list[str]]] = {}
    values: list[str] = []
    for line, word in words:
        if word.startswith("--") and len(word) > 2:
            name, equals, value = word[2:].partition("=")
            values = [value] if equals else []
            given[name.replace("-", "_")] = line, values
        elif not (values and word.startswith(("$@", "${")) and "@" in word):
            values.append(word)
    config = Config()
    for name, (line, values) in given.items():
        if len(values) > 1 and not any(map(_VARIABLE.search, values)):
            config.put(name, [scalar(value) for value in values], line, Origin.DECLARED)
        else:
            _declare(config, name, " ".join(values) if values else "true", line)
    return config


def _declare(config: Config, key: str, text: str, line: int) -> None:
    value: Any = text
    if _VARIABLE.search(text):
        config.put(key, text, line, Origin.UNKNOWN)
        return
    if text.startswith(("[", "{")):
        value = flow_value(re.sub(r"(?<=[{,])( ?\w+):(?=\S)", r"\1: ", text) if text[0] == "{" else text)
    elif len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        value = text[1:-1]
    elif text not in ("", "~"):
        value = scalar(text)
    config.put(key, value, line, Origin.DECLARED)


def _hydra_error(ledger: Ledger, writer: Writer, line: int, found: re.Match[str]) -> None:
    """Hydra repeats the overrides when a job fails. They count only where the log shows nothing better."""
    words = value_or_text(found[1].rstrip())
    ledger.close(writer)
    printing = any(len(block.lines) > 20 for block in ledger.blocks.values())
    if not isinstance(words, list) or printing or any(launch.config for launch in ledger.launches[-1:]):
        return
    config = _overrides([(line, str(word)) for word in words])
    if framework := identify(config.settings):
        if not ledger.launches or ledger.launches[-1].framework != framework:
            ledger.preludes.commands.append(Command(ledger.add(framework, line), traced=True, wrapper=False))
        launch = ledger.launches[-1]
        launch.source, launch.config, launch.last_line = "command", config.settings, line


_FAILED = "Error executing job with overrides: "
RECORDS = [
    Record((_FAILED,), re.compile(_FAILED + r"(\[.*)"), _hydra_error),
    Record(_CUES, re.compile(_LAUNCHER), _Command, driver_only=True),
    Record(("=(",), re.compile(r"^(?=.*=\()((?:[^#]{0,200}?[\s;])??)(\w{1,60})(\+?)=\("), _array, driver_only=True),
]
