"""Which variables, options and settings hold a secret.

Scanners for source code take `pad_token` for one, or miss a short `judge_key`. Here an unknown kind of token or key
counts as secret: a setting that is hidden needlessly is still compared.
"""

import re
from functools import lru_cache

MENTION = re.compile(r"(?i)token|key|pass|pwd?|pat|secret|cred|auth|cookie|hook|dsn|jwt|bearer|sas|conn")

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = re.compile(
    r"passw|passphrase|secret(?!ar)|credential|webhook"
    r"|\b(?:auth|authorization|bearer|cookies?|creds|dsn|jwt|conn(?:ection)? str(?:ing)?)\b"
    r"|(?:\b|(?=api))(?:api|access|auth|hf|hub|private|refresh|session|wandb) ?(?:key|token)s?\b"
)
_ABBREVIATIONS = {"pass", "pw", "pwd", "pat", "sas"}
_PLACES = {"file", "path"}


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
    if not leaf or _is_harmless(leaf) or (name == "PWD" and value.startswith("/")):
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


def _is_harmless(words: tuple[str, ...]) -> bool:
    return len(words) > 1 and words[-2] in _HARMLESS.get(words[-1], ())
