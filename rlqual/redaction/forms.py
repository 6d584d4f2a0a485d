"""The secrets that show by their form, or by the name of their variable, option or setting.

Scanners for source code take `pad_token` for one, or miss a short `judge_key`. Here an unknown kind of token or key
counts as secret: a setting that is hidden needlessly is still compared.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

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
    rf"""(?:\x1b\[[\d;]*m|(?<![\w.-]))(?P<name>[\w.-]+)(?![\w.-]){_COLOUR}(?P<sign>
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

MENTION = re.compile(r"(?i)token|key|pass|pwd?|pat|secret|cred|auth|cookie|hook|dsn|jwt|bearer|sas|conn")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(
    r"passw|passphrase|secret(?!ar)|credential|webhook"
    r"|\b(?:auth|authorization|bearer|cookies?|creds|dsn|jwt|conn(?:ection)? str(?:ing)?)\b"
    r"|(?:\b|(?=api))(?:api|access|auth|hf|hub|private|refresh|session|wandb) ?(?:key|token)s?\b"
)
_ABBREVIATIONS = {"pass", "pw", "pwd", "pat", "sas"}
_PLACES = {"file", "path"}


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


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# A name that ends so tells about a secret, and does not hold it.
_ABOUT = _PLACES | _set(
    "budget count dir enabled env error exception id ids len length limit method mode name port provider py region "
    "scheme size sock timeout type user username var variable warning"
)
# What a `..._token` or a `..._key` is in training, and a `..._pass`.
_HARMLESS = {
    "token": _set(
        "action answer assistant audio begin bos call close cls completion content decoder delimiter end eod eom eos "
        "eot filler first generated image img last mask max min negative new next no num open pad padding per "
        "placeholder positive prefix prompt reasoning response sampled sep separator special split start step stop "
        "suffix tag target think thinking tool turn unexpected unk unknown video vision yes"
    ),
    "key": _set(
        "accuracy answer audio cache chosen column completion content context data dataset duplicate field fn group "
        "id image images index info input instruction label length loss mask message messages metadata metric missing "
        "output primary problem prompt public query question reference rejected response reward score solution sort "
        "source split system target task text thinking tool tools truth uid unexpected unknown value video"
    ),
    "pass": _set("all backward first forward last multi must one per second single test tests two"),
}
_NO_VALUE = re.compile(
    r"(?i:true|false|yes|no|on|off|none|null|empty|auto|\[redacted.*)|-?(?:\d\d?|\d*\.\d+)(?:e-?\d+)?"
    r"|\W{0,2}|\*+|\$[A-Z_]+|\$\{[\w.:]+\}|<[A-Z_]+>"
)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[/?[A-Z]+\]|\W+|\d{1,5}")


def names_secret(name: str, value: str) -> bool:
    """Whether the whole value is a secret. `name` may be an option, a header or a dotted key."""
    value = value.strip()
    words = _words(name)
    if not words or words[-1] in _ABOUT or _NO_VALUE.fullmatch(value):
        return False
    if _ALWAYS.search(" ".join(words)):
        return True
    if looks_random(value) and any(word.endswith(("key", "token", "keys", "tokens")) for word in words):
        return True
    leaf = _words(last := name.rpartition(".")[2])
    if last.isupper():  # as in JUDGE_KEY_PROD
        while len(leaf) > 2 and leaf[-1] not in ("key", "token") and {"key", "token"} & {*leaf[1:]}:
            leaf = leaf[:-1]
    if leaf[1:] and leaf[-1] == "keys" and re.search(r"\d", value):  # without a digit, they are names of fields
        leaf = (*leaf[:-1], "key")
    is_harmless = len(leaf) > 1 and leaf[-2] in _HARMLESS.get(leaf[-1], ())
    if not leaf or is_harmless or (name == "PWD" and value.startswith("/")):
        return False
    if leaf[-1] == "token":
        return not _SPECIAL_TOKEN.fullmatch(value)
    return value not in _HARMLESS["key"] if leaf[-1] == "key" else leaf[-1] in _ABBREVIATIONS


def names_secret_file(name: str, value: str) -> bool:
    """As `JUDGE_KEY_FILE` and `--credentials` may."""
    words = _words(name)
    return names_secret("_".join(words[:-1]) if words and words[-1] in _PLACES else name, value)


def looks_random(value: str) -> bool:
    """A name such as `Org/Model2-135M-Instruct` has short parts, with few digits in each."""
    if not re.fullmatch(r"(?a)(?=.*\d)(?=.*[A-Za-z])[\w+=][\w+=/-]{19,}", value):
        return False
    parts = re.findall(r"[A-Za-z\d]{8,}", value)
    is_uuid = re.fullmatch(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", value)
    return bool(is_uuid) or any(len(part) >= 16 or len(re.findall(r"\d+", part)) > 2 for part in parts)


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name)) if MENTION.search(name) else ()
