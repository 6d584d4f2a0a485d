"""reward-replay's probes and warnings, on reward functions as people write them, with no model."""

import functools
import json
import os
import random
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from trl.rewards import accuracy_reward, think_format_reward

from rlqual.adapters.trl.rewards import Rewards
from rlqual.capture.reward_probes import probe_rewards
from rlqual.capture.rewards import Candidate, replay_rewards
from rlqual.evidence.declaration import Declaration, DeclaredReward, DeclaredSampling
from rlqual.evidence.records import Plan, Rollout
from rlqual.evidence.trajectories import Trajectory
from rlqual.evidence.views import ArmEvidence, PhaseEvidence, WorkerEvidence
from rlqual.gates.judgement import judge_gate
from rlqual.rewards.builtin import BUILT_IN, last_number
from tests.support.runs import model_folder

GSM8K = os.environ.get("RLQUAL_GSM8K", "")
SOLUTIONS = Path(GSM8K).with_name("solutions.jsonl") if GSM8K else Path("absent")
BOXED = "Put the final answer in \\boxed{}."
XML = "Respond in this format:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
SUMS = [(12, 5), (30, 4), (7, 1), (41, 20)]


@functools.cache
def tokenizer(*special):
    loaded = transformers.AutoTokenizer.from_pretrained(model_folder())
    loaded.add_special_tokens({"additional_special_tokens": list(special)})
    return loaded


def sums(instruction="", answer=str):
    prompts = ([{"role": "user", "content": f"What is {a} + {b}? {instruction}"}] for a, b in SUMS)
    return [{"prompt": prompt, "answer": answer(a + b)} for prompt, (a, b) in zip(prompts, SUMS, strict=True)]


def guesses(form="It is {}."):
    """For each row one right answer, and wrong ones that are shorter and longer."""
    return [[form.format(guess) for guess in (a + b, 3, 1000 + a, 99)] for a, b in SUMS]


def judged(functions, rows, texts, *, weights=None, special=(), finish="stop", gate="reward-replay"):
    """The gate's result for one rollout, whose functions are called as TRL calls them."""
    words, names = tokenizer(*special), [function.__name__ for function in functions]
    arguments, stop = SimpleNamespace(reward_weights=weights), [words.eos_token_id]
    trainer = SimpleNamespace(reward_func_names=names, reward_funcs=functions, args=arguments, state=SimpleNamespace())
    scorer, samples = Rewards(trainer, words), []
    for group, text in ((group, text) for group, own in enumerate(texts) for text in own):
        tokens = words.encode(text, add_special_tokens=False) + stop * (finish == "stop")
        facts = {"id": len(samples), "group": group, "prompt_id": f"p{group}", "finish": finish}
        samples.append(Trajectory.of([5, 6 + group], tokens, text=text, **facts))
    scorer.keep(1, {sample.id: rows[sample.group] for sample in samples}, {})
    candidates = [Candidate.of(1, sample) for sample in samples]
    for at, scores in enumerate(zip(*(scorer.score(name, candidates) for name in names), strict=True)):
        total, by_name = scorer.combine(candidates[at], list(scores))[0], dict(zip(names, scores, strict=True))
        samples[at] = replace(samples[at], reward=total, rewards=by_name)
    worker = WorkerEvidence(0, rollouts={1: Rollout(1, 0, 0)}, trajectories={1: samples})
    worker.replayed_rewards = replay_rewards(scorer, {1: samples})
    worker.reward_probes = probe_rewards(scorer, {1: samples}, stop)
    reward = DeclaredReward(weights=dict(zip(names, weights or [], strict=False)))
    declared = Declaration(1, 1, sampling=DeclaredSampling(stop_tokens=stop), reward=reward)
    return judge_gate(ArmEvidence("a", Plan(declared=declared), PhaseEvidence("continuous", [worker])), gate)


def warnings(result):
    return [warning.text for warning in result.warnings]


def by_text(rule, name="accuracy"):
    def function(completions, answer, **_):
        return [float(rule(own[0]["content"], right)) for own, right in zip(completions, answer, strict=True)]

    function.__name__ = name
    return function


def of_the_text_alone(rule, name):
    def function(completions, **_):
        return [float(rule(own[0]["content"])) for own in completions]

    function.__name__ = name
    return function


def inside(text, opening="<answer>", closing="</answer>"):
    return text.split(opening)[-1].split(closing)[0].strip()


@pytest.mark.parametrize(
    ("rule", "instruction", "form"),
    [
        (lambda text, answer: re.findall(r"\d+", text) == [answer], "", "It is {}."),
        (lambda text, answer: inside(text) == answer, XML, "<answer>{}</answer>"),
        (lambda text, answer: f"\\boxed{{{answer}}}" in text, BOXED, "\\boxed{{{}}}"),
        (lambda text, answer: text.rpartition("####")[2].strip() == answer, "Give it after ####.", "#### {}"),
        (lambda text, answer: -(inside(text) != answer), XML, "<answer>{}</answer>"),
        (last_number, BOXED, "It is {}."),
        (lambda text, answer: text.strip() == answer, "\nAnswer:", "{}"),
        (lambda text, answer: inside(text) == answer and "<answer>" not in text, f"{XML} <answer>", "{}</answer>"),
        (
            lambda text, answer: f"<answer>{answer}<" in text,
            "Only the number, in <answer> tags.",
            "<answer>{}</answer>",
        ),
        (lambda text, answer: text.split("Final Answer: ")[-1] == answer, "End with 'Final Answer: N'.", "{}"),
        (lambda text, answer: text.endswith(f"{{{answer}}}"), "Make sure the answer is boxed.", "\\boxed{{{}}}"),
        (lambda text, answer: text.split("Answer: ")[-1].strip("\\boxed{}") == answer, "Answer: \\boxed{N}", "{}"),
    ],
)
def test_a_sound_reward_raises_no_alarm(rule, instruction, form):
    assert judged([by_text(rule)], sums(instruction), [["No", "Hm"]] * 4).status == "pass"
    result = judged([by_text(rule)], sums(instruction), guesses(form))
    true_of_last_number = "cut off before its answer" if rule is last_number else "nothing"
    assert result.status == "pass"
    assert [text for text in warnings(result) if true_of_last_number not in text] == []


@pytest.mark.parametrize(
    ("rule", "rows", "words"),
    [
        (lambda text, answer: inside(text) == answer, sums(BOXED), ["form that the prompt asks for", "boxed{17}"]),
        (lambda text, answer: inside(text) == answer, sums(XML, int), ["`answer` held '17'"]),
        (lambda text, answer: inside(text) == answer, sums(XML, "So:\n#### {}".format), ["though it pays for 'So:"]),
        (lambda text, answer: not last_number(text, answer), sums(), ["pays more", "another row"]),
    ],
)
def test_proof_fails_the_gate(rule, rows, words):
    result = judged([by_text(rule)], rows, guesses())
    assert result.status == "fail"
    assert all(word in result.cause for word in ["`accuracy`", *words]), result.cause


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (lambda text, answer: answer in text, "lists several answers"),
        (lambda text, answer: inside(text, "is ", ".") in answer, "an empty completion the full reward"),
        (lambda text, answer: text[-1] == "." and answer in text.split(), "raises on an empty completion"),
        (lambda text, answer: bool(re.search(r"\d\d", text)), "under a row that has another answer"),
        (lambda text, answer: False, "gave 0 to all 16"),
    ],
)
def test_what_is_only_suspect_is_a_warning(rule, words):
    result = judged([by_text(rule)], sums(), guesses())
    assert result.status == "pass"
    assert any(words in text and "`accuracy`" in text for text in warnings(result)), warnings(result)


def brevity(completions, answer, **_):
    lengths = [len(own[0]["content"]) for own in completions]
    bonuses = [0.5 - (length - min(lengths)) / (max(lengths) - min(lengths) or 1) for length in lengths]
    rights = [last_number(own[0]["content"], right) for own, right in zip(completions, answer, strict=True)]
    return [bonus if right else min(0, bonus) for bonus, right in zip(bonuses, rights, strict=True)]


def in_eights(completions, **_):
    return np.array([len(own[0]["content"]) % 2 for own in completions]).reshape(-1, 8).ravel().tolist()


@pytest.mark.parametrize(
    "other", [brevity, by_text(lambda text, answer: -0.001 * len(text) * last_number(text, answer), "cost"), in_eights]
)
def test_a_function_beside_a_sound_one_need_not_pay_for_the_answer(other):
    sound = by_text(lambda text, answer: f"\\boxed{{{answer}}}" in text)
    result = judged([sound, other], sums(BOXED), guesses("\\boxed{{{}}}"))
    assert result.status == "pass", result.cause
    assert not any("raises" in text or "asks for" in text for text in warnings(result))


def test_an_echo_that_holds_the_answer_is_shown():
    rows = [row | {"answer": str(a)} for row, (a, _) in zip(sums(), SUMS, strict=True)]
    found = warnings(judged([by_text(lambda text, answer: answer in text)], rows, guesses()))
    assert any("the prompt, echoed" in text and "What is 12 + 5?" in text for text in found), found


@pytest.mark.parametrize("special", [(), ("<answer>", "</answer>")])
def test_tags_that_decoding_drops_fail_and_a_format_not_yet_learned_does_not(special):
    tagged = of_the_text_alone(lambda text: bool(re.search("(?s)<answer>.*</answer>", text)), "tagged")
    result = judged([by_text(last_number), tagged], sums(XML), guesses(), special=special)
    assert result.status == ("fail" if special else "pass")
    assert ("`tagged` pays for" in result.cause and "special tokens" in result.cause) == bool(special)


def test_each_function_is_reported_with_its_weight():
    unused = of_the_text_alone(lambda text: 0, "only_logged")
    functions = [by_text(last_number), think_format_reward, unused]
    result = judged(functions, sums(), guesses(), weights=[2.0, 0.5, 0.0])
    assert result.measured["functions"]["accuracy"] == {
        **{"weight": 2.0, "completions": 16, "unscored": 0},
        **{"mean": 0.25, "least": 0.0, "most": 1.0},
    }
    constant = [text for text in warnings(result) if "taught nothing" in text]
    assert constant == ["`think_format_reward` gave 0 to all 16 completions that it scored, so it taught nothing here."]


@pytest.mark.parametrize(
    ("rule", "finish", "warning"),
    [
        (lambda text, answer: answer in text, "stop", None),
        (lambda text, answer: answer in text, "length", "32 of 32 responses were truncated"),
        (lambda text, answer: len(text), "stop", "the longer in"),
        (lambda text, answer: -len(text), "stop", "the shorter in"),
    ],
)
def test_a_weak_signal_is_a_warning(rule, finish, warning):
    texts = [[text + "!" * at for at, text in enumerate(own * 2)] for own in guesses()]
    found = warnings(judged([by_text(rule)], sums(), texts, finish=finish, gate="mixed-reward-groups"))
    assert [warning in text for text in found] == [True] * bool(warning), found


def test_a_function_that_does_not_repeat_itself_is_named():
    chance = random.Random(0)
    result = judged([by_text(last_number), of_the_text_alone(lambda _: chance.random(), "judge")], sums(), guesses())
    assert result.status == "fail"
    assert "`judge`" in result.cause
    assert "`accuracy`" not in result.cause


def test_the_calls_are_bounded_whatever_the_rollout():
    def calls_and_completions(copies):
        sizes = []
        judged([lambda completions, **_: sizes.append(len(completions)) or [0.0] * sizes[-1]], *copies)
        return sizes[3:]  # after the trainer's call, and the two of the replay

    few, many = (calls_and_completions((sums(XML) * n, guesses() * n)) for n in (1, 20))
    assert few == many
    assert len(few) <= 6
    assert sum(few) <= 400


def as_trl_calls_it(name):
    def function(completions, solution, **_):
        return list(map(BUILT_IN[name], [own[0]["content"] for own in completions], solution))

    if name == "letter-share":  # which takes no answer
        return of_the_text_alone(BUILT_IN[name], name)
    function.__name__ = name
    return function


@pytest.mark.long
@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs solutions.jsonl beside RLQUAL_GSM8K's file")
@pytest.mark.parametrize("instruction", ["", BOXED])
@pytest.mark.parametrize("name", [*BUILT_IN, "accuracy_reward"])
def test_every_warning_on_gsm8k_is_true(name, instruction):
    """The completions are the solutions of the data set's four models."""
    function = accuracy_reward if name == "accuracy_reward" else as_trl_calls_it(name)
    problems = [json.loads(line) for line in SOLUTIONS.read_text().splitlines()]
    for chosen in (problems[first : first + 8] for first in range(0, len(problems), 8)):
        rows, texts = [], []
        for problem in chosen:
            worked, _, final = problem["ground_truth"].rpartition("A: ")
            prompt = [{"role": "user", "content": f"{problem['question']} {instruction}"}]
            gold = f"${final}$" if name == "accuracy_reward" else f"{worked}#### {final}"
            rows.append({"prompt": prompt, "solution": gold})
            texts.append([own["solution"] for own in problem.values() if isinstance(own, dict)])
            if instruction:
                texts[-1] = [re.sub(r"A: (.*)$", r"$\\boxed{\1}$", text) for text in texts[-1]]
        result = judged([function], rows, texts)
        assert result.status == "pass", result.cause
        for warning in warnings(result):
            assert is_true(warning, function, rows, texts), warning


def is_true(warning, function, rows, texts):
    def pays(row, text):
        return function(completions=[[{"role": "assistant", "content": text}]], solution=[row["solution"]])[0]

    if shown := re.search(r"the full reward of a right answer: '(.*)'\.$", warning):
        return any(pays(row, shown[1].replace("\\\\", "\\").replace("\\n", "\n")) == 1 for row in rows)
    if "so it taught nothing" in warning:
        return len({pays(row, text) for row, own in zip(rows, texts, strict=True) for text in own}) == 1
    if "No sample earned more than the prompt, echoed" in warning:
        best = max(pays(row, text) for row, own in zip(rows, texts, strict=True) for text in own)
        return any(pays(row, row["prompt"][0]["content"]) >= best for row in rows)
    return False
