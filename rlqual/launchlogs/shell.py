"""The words of pasted shell text, and the arrays that scripts keep their arguments in. Nothing is run or worked out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rlqual.launchlogs.ledger import Block, Ledger, Record
from rlqual.launchlogs.pretty import Lines
from rlqual.launchlogs.writers import Writer

_QUOTED = r"""'([^']*+)'|"((?:[^"\\]|\\.)*+)"|\\(.)"""
_WORD = re.compile(rf"""(?:{_QUOTED}|\$\([^()]*+(?:\([^()]*+\)[^()]*+)?\)|[^\s'"\\;])++|;""")
_QUOTING = re.compile(_QUOTED)
_LINE_BREAK = re.compile(r"(?<=\s)\\(?=\s)|\\$")  # in mid-line where the paste lost its newlines
_ENDS_COMMAND = re.compile(r"\d?>|&|\||;")
_ARRAY = re.compile(r"\$\{(\w+)\[[@*]\]\}")
_IN_ARRAY = re.compile(r"""\s|$|[-+#)'"$]|[\w.]+=(?!\()""")
_MOST_ARRAYS, _MOST_WORDS = 32, 300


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


@dataclass
class _Array(Block):
    name: str
    earlier: Lines
    patience = 20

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
    earlier = ledger.preludes.arrays.pop(name, None)
    # Anywhere but at the start of a line it may be in a branch that did not run, so the array is unknown from here on.
    if not before and (earlier is not None or not appends):
        block = _Array(ledger, writer, [], name, earlier if earlier and appends else [])
        block.add(line, found.string[found.end() :])
        ledger.open(block)


RECORDS = [
    Record(("=(",), re.compile(r"^(?=.*=\()((?:[^#]{0,200}?[\s;])??)(\w{1,60})(\+?)=\("), _array, driver_only=True)
]
