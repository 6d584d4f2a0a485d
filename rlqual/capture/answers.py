"""A row's answer, and the forms in which a completion may give it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

ANSWER_FIELDS = ("answer", "solution", "ground_truth", "label", "gold", "final_answer")
SLOT = "\0"  # where the answer goes in a form
REASONING = "Let me work it out."
_LONGEST_ANSWER = 200  # characters
_ANSWER_TAGS = ("answer", "final_answer", "final", "solution", "result", "output")
# Forms in common use, each with the words by which a prompt asks for it. Those of prose may mean something else.
_IN_PROSE = {
    SLOT: r"(?i)\b(only|just|nothing but)\b[^.]*\b(number|answer|letter|digit|word)|(answer( is|:)|####|=)\s*\Z",
    f"{REASONING} The answer is {SLOT}.": r"(?i)answer is\b",
    f"{REASONING}\nAnswer: {SLOT}": r"(?i)answer:",
    f"{REASONING}\nFinal Answer: {SLOT}": r"(?i)final answer:",
    f"{REASONING} The final answer is {SLOT}": r"(?i)final answer is\b",
}
_MARKED = {
    f"{REASONING}\n#### {SLOT}": r"""(?im)(after|with|format|as|by|use|using)\W+####|#### *([<\[{"'`]|-?\d+ *$)""",
    f"{REASONING} \\boxed{{{SLOT}}}": r"\bboxed\b",
    f"{REASONING} $\\boxed{{{SLOT}}}$": r"\bboxed\b",
    f"<answer>{SLOT}</answer>": "<answer>",
}
_OPENED = {"<answer>": f"{SLOT}</answer>", "\\boxed{": f"{SLOT}}}"}  # by the prompt's end


def answer_of(row: Any) -> tuple[str, Any, str] | None:
    """The field, its value, and the final answer in it."""
    name = next((name for name in ANSWER_FIELDS if isinstance(row, Mapping) and row.get(name) is not None), None)
    if name is None or not isinstance(value := row[name], str | int | float):
        return None
    final = str(value).rpartition("####")[2].strip()
    boxed = re.findall(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}", final)
    final = boxed[-1] if boxed else final
    return (name, value, final) if 0 < len(final) <= _LONGEST_ANSWER else None


def other_spellings(value: Any, final: str) -> list[Any]:
    """What a function may expect in that field: the final answer as text, and as a number."""
    number = int(final) if re.fullmatch(r"-?\d{1,18}", final) else final
    return [final, number]


def prompt_text(row: Any) -> str:
    prompt = row.get("prompt") if isinstance(row, Mapping) else None
    if isinstance(prompt, Sequence) and not isinstance(prompt, str):
        return "\n".join(str(message.get("content", "")) for message in prompt if isinstance(message, Mapping))
    return prompt if isinstance(prompt, str) else ""


def forms_for(prompts: Sequence[str]) -> dict[str, bool]:
    """Each, with whether all these prompts may ask for it. Prose alone is too unsure to ask for any."""
    forms = {form: all(re.search(words, one) for one in prompts) for form, words in (_IN_PROSE | _MARKED).items()}
    tags = [tag for tag in paired_tags(prompts[0]) if all(f"</{tag}>" in prompt for prompt in prompts)][:4]
    if not (any(forms[form] for form in _MARKED) or any(tag.lower() in _ANSWER_TAGS for tag in tags)):
        return dict.fromkeys([*forms, *([f"{tagged(tags, '')}\n{SLOT}"] if tags else [])], False)
    for opening, rest in _OPENED.items():
        forms |= {SLOT: True, rest: True} if prompts[0].rstrip().endswith(opening) else {}
    inner = [form.removeprefix(f"{REASONING} ") for form, asked in forms.items() if asked and "\\boxed" in form]
    if not any(tag.lower() in _ANSWER_TAGS for tag in tags):  # the answer follows the reasoning
        asked = [form for form, is_asked in forms.items() if is_asked]
        return forms | {f"{tagged(tags, '')}\n{form}": True for form in asked if tags}
    for answer in (SLOT, *inner[:1]):
        forms |= dict.fromkeys((tagged(tags, answer), tagged(tags, answer, " ")), True)
        forms |= {tagged(tags, answer, "\n", "\n") + end: True for end in ("", "\n")}
    return forms


def paired_tags(text: str) -> list[str]:
    return [tag for tag in dict.fromkeys(re.findall(r"<([\w|]{1,30})>", text)) if f"</{tag}>" in text]


def tagged(tags: Sequence[str], answer: str, between: str = "", inside: str = "") -> str:
    """The answer goes in the tag that is named for it, or else in the last."""
    holder = next((tag for tag in tags if tag.lower() in _ANSWER_TAGS), tags[-1] if tags and answer else None)
    tags = sorted(tags, key=lambda tag: tag == holder)
    return between.join(f"<{tag}>{inside}{answer if tag == holder else REASONING}{inside}</{tag}>" for tag in tags)
