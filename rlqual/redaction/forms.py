"""Finds the secrets in a text that show by their form, or by the name that stands before them."""

import re
from collections.abc import Iterator

from rlqual.redaction.names import MENTION, names_secret

Span = tuple[int, int]

_IN_URL = r"""[^\s'"<>]"""
_FORMS = [
    re.compile(form)
    for form in (
        rf"""://([^\s/'"@:]{{0,200}}:(?!\d+/){_IN_URL}{{1,500}}?|[^\s/'"@]{{1,500}})@(?![^\s/'",@]{{0,200}}@)""",
        rf"(?i)[?&](?:sig|(?:x-\w+-)?signature|code)=((?:(?!&){_IN_URL})+)",
        # Whoever knows a webhook's path can post to it.
        rf"://(?:hooks\.[\w.-]+|[\w-]+\.webhook\.[\w.-]+|(?:[\w.:-]+/){{1,6}}?(?:(?:web)?hooks?))/({_IN_URL}{{8,}})",
        r"/bot(\d{6,}:[\w-]{20,})",
        r"\b[Bb]earer ((?![a-z]+\b)[\w.~+/=-]{6,})",
        r"""(?<![\w-])(?:-u|--user|--proxy-user)[ =]['"]?[\w.@-]*:(?!//)([^\s'"]+)""",
        r"\blogin (?:--\w+ )?([\da-f]{40})\b",
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----.*?(?:-----END [A-Z ]*-----|\Z))",
        r"(?<![\w-])(eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)",
        # A provider's prefix, and then more letters in a row than a model's name has.
        r"(?<![\w-])(hf_[A-Za-z\d]{30,}|(?<!/)hf_(?=[a-z]*[A-Z\d])[A-Za-z\d]{16,}(?![\w/-]))",
        r"(?<![\w-])((?:sk|rk|gh[pousr]|github_pat|gsk|xai|r8|nvapi|npm|pypi|tgp|wandb_v1)[-_]"
        r"(?=[\w-]{0,40}?[A-Za-z\d]{16})(?=[a-z_-]*[A-Z\d])[\w-]+)",
        r"(?<![\w-])((?:glpat-|xox[abeprs]-|AIza|ya29\.)[\w-]{16,}|A[KS]IA[A-Z\d]{16}\b)",
    )
]
_LONG_WORD = re.compile(r"[A-Za-z\d]{32,}")
_SYLLABLE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")

_COLOUR = r"(?:\x1b\[[\d;]*m){0,3}"
_NAME = re.compile(
    rf"""(?:\x1b\[[\d;]*m|(?<![\w.-]))(?P<name>[\w.-]++){_COLOUR}(?P<sign>
        \\?['"],[ ]?(?=b?\\?['"])  # in a list of arguments, or a pair
      | ['"],[^()]{{0,80}}?default=(?=['"])  # in a source file, as is the next
      | :[ ][\w.\[\] |]{{1,40}}[ ]=[ ](?=['"])
      | [ ]*[|│\t][ ]*(?=[^\s|│])  # in a table's next cell
      | :\s+value:[ ]  # as W&B saves it
      | :[ ]*(?:[>|][-+]?)?\r?\n[ ]+(?:-[ ])?(?=\S{{1,8192}}(?<!:)\r?(?:\n|\Z))  # alone on YAML's next line
      | (?:\\?['"]\]?)?{_COLOUR}[ ]{{0,40}}(?:=>?(?!=)|:(?!//|:)|%3[Dd])(?:[ \t]+(?=\S))?
      | [ ]\.{{3,}}[ ]  # in Megatron's table
      | [ ]+(?=[^\s-])  # after an option
    )(?=(?P<colour>{_COLOUR}))""",
    re.VERBOSE,
)
_SCHEME = r"(?i:(?:bearer|basic|token|digest|api-?key) )?"
_QUOTED = re.compile(
    rf"""(?:b|\w{{1,30}}\()?(?P<quote>\\?['"]){_SCHEME}"""
    r"""(?P<value>(?:'"'"'|'\\''|(?!(?P=quote))(?:\\.|.)){0,8192})"""  # the first two are a shell's quoted quote
    r"""|[\[(](?=['"])(?P<several>[^\])]{1,8192})"""
)
_BARE = re.compile(rf"""{_SCHEME}([^\s'"\x1b]{{0,8192}})""")
_PHRASE = re.compile(rf"""{_SCHEME}([^\r\n'"\x1b]{{0,8192}})""")
_NEXT_SETTING = re.compile(r"[&;,] ?[\w.-]{1,60}=|, [\w.-]{1,60}: ")
_HAS_SPACES = re.compile(r"(?i)(?:cookie|authorization|password|passphrase)$")
_DEFAULTING = ("getenv(", "environ.get(", "environ.setdefault(", "putenv(")
_LAST_WORD = re.compile(r"[A-Za-z]+ \Z")
_CALLABLE = re.compile(r"lambda|len|key|[\w.]*(?:get|getter\(.*)")  # in a traceback's line that sorts


def find_secrets(text: str) -> list[Span]:
    """In order, and none overlapping."""
    spans = [found.span(1) for form in _FORMS for found in form.finditer(text)]
    spans += [found.span() for found in _LONG_WORD.finditer(text) if _is_gibberish(found[0])]
    merged: list[Span] = []
    for start, end in sorted([*spans, *_after_names(text)]):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def _is_gibberish(word: str) -> bool:
    """Neither a class's name, which has long syllables, nor a hash, which has one case."""
    return word not in (word.lower(), word.upper()) and len(_SYLLABLE.findall(word)) > len(word) / 3


def _after_names(text: str) -> Iterator[Span]:
    if not MENTION.search(text):
        return
    done = 0
    for found in _NAME.finditer(text):
        if found.start() < done or not MENTION.search(found["name"]) or not _gives_a_value(found):
            continue
        name, before = found["name"], text[max(0, found.start() - 20) : found.start()]
        start, end = _value_after(found)
        if name.lower() in ("key", "token") and found["sign"] == ": " and (word := _LAST_WORD.search(before)):
            name = word[0] + name  # as in "unknown token: ..."
        sorts = found[0] == "key=" and before.endswith((" ", "(")) and _CALLABLE.fullmatch(text, start, end)
        if not sorts and names_secret(name, text[start:end]):
            done = end
            yield start, end


def _gives_a_value(found: re.Match[str]) -> bool:
    """A space does so only after an option, and a comma only after an option, a header or a variable."""
    name, sign = found["name"], found["sign"]
    if sign.strip(" ") in ("|", "│", "\t"):
        return "_" in name or "-" in name
    if "\n" in sign and "value:" not in sign:  # and not the body of Python's `if token:`
        return not found.string[max(0, found.start() - 2) : found.start()].rpartition("\n")[2].strip()
    if sign.isspace():
        return name.startswith("--")
    is_default = found.string.endswith(_DEFAULTING, 0, max(0, found.start() - 1))
    return "," not in sign or "-" in name or name == "Authorization" or is_default


def _value_after(found: re.Match[str]) -> Span:
    text, at = found.string, found.end("colour")
    if quoted := _QUOTED.match(text, at):
        return quoted.span(quoted.lastgroup or 0)
    has_spaces = ":" in found["sign"] and _HAS_SPACES.search(found["name"])
    bare = (_PHRASE if has_spaces else _BARE).match(text, at)
    assert bare is not None
    is_cookie = has_spaces and has_spaces[0].lower() == "cookie"  # whose parts look like settings
    value = bare[1] if is_cookie else _NEXT_SETTING.split(bare[1], maxsplit=1)[0]
    return bare.start(1), bare.start(1) + len(value.rstrip(" ,;:.)}\\`"))
