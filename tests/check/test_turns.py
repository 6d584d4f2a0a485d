"""With tools, environments and `rollout_func`, the tokens trained on are those sampled, turn by turn."""

import pytest

from tests.check.support import assert_trains_as_unobserved, check_script
from tests.stacks.support import word_model
from tests.support.marks import long_but

CHATS = '''
model = MODEL = {model!r}
rows = [{{**row, "prompt": [{{"role": "user", "content": row["prompt"]}}]}} for row in rows]
config["max_completion_length"] = 24

def reward(completions, completion_ids, **_):
    return [len(messages) + ids[0] % 3 for messages, ids in zip(completions, completion_ids)]

def add(a: int, b: int) -> int:
    """Adds two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b
'''
TOOLS = CHATS + 'extra["tools"] = [add]\n'
ENVIRONMENT = (
    CHATS
    + """
class Calculator:
    def reset(self, **row):
        self.calls = 0
        return f" {{int(torch.randint(10, ()))}}"

    def add(self, a: int, b: int) -> int:
        self.calls += 1
        return a + b

    add.__doc__ = globals()["add"].__doc__

    def get_reward(self):
        return 0.5 * self.calls

extra["environment_factory"] = Calculator
"""
)
ROLLOUT = """
RESULT, MASKED = [7, 8], 0
SAMPLING = dict(do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
def history(tokens):
    return tokens

def rollout(prompts, trainer):
    def turn(context):
        ids = torch.tensor([context])
        drawn = trainer.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, **SAMPLING)
        return drawn[0, len(context):].tolist()

    prompt_ids, completions, masks = trainer.processing_class(prompts)["input_ids"], [], []
    for prompt in prompt_ids:
        first = turn(prompt)
        second = turn(prompt + history(first) + RESULT)
        completions.append(first + RESULT + second)
        masks.append([1] * len(first) + [MASKED] * len(RESULT) + [1] * len(second))
    return dict(prompt_ids=prompt_ids, completion_ids=completions, logprobs=None, env_mask=masks)

extra["rollout_func"] = rollout
config.update(max_completion_length=8)
"""
UNMASKED = """
class Trainer(GRPOTrainer):
    def _tool_call_loop(self, *given):
        mask, *others = super()._tool_call_loop(*given)
        return [[1] * len(row) for row in mask], *others
"""
SCRIPTS = {"tools": TOOLS, "environment": ENVIRONMENT, "rollout_func": ROLLOUT}
SCRIPTS["rollout_func with its own stops"] = ROLLOUT + "SAMPLING.update(eos_token_id=[1, *range(20, 30)])"
FAULTS = {
    "a tool's result is trained on": (TOOLS + UNMASKED, "tool tokens"),
    "an environment's result is trained on": (ENVIRONMENT + UNMASKED, "tool tokens"),
    "rollout_func masks nothing": (ROLLOUT + "MASKED = 1", "tool tokens"),
    "a later turn saw another history": (ROLLOUT + "history = lambda tokens: tokens[1:]", "trained ids differ"),
}


def filled(code):
    return code.format(model=word_model("qwen3")) if "{model!r}" in code else code


@pytest.mark.parametrize("name", long_but(SCRIPTS, "environment", "rollout_func"))
def test_several_turns_qualify_and_end_on_the_same_bytes(tmp_path, name):
    checked = check_script(tmp_path, filled(SCRIPTS[name]))
    checked.assert_healthy()
    assert any(len(sample.spans) > 1 for batch in checked.arm.continuous.batches for sample in batch.samples)
    assert_trains_as_unobserved(checked, tmp_path)


@pytest.mark.parametrize("name", long_but(FAULTS, "a tool's result is trained on"))
def test_a_fault_in_the_turns_is_rejected(tmp_path, name):
    code, cause = FAULTS[name]
    checked = check_script(tmp_path, filled(code), quick=True)
    checked.assert_rejected("token-ledger", cause)
    assert checked.judgement.failures[0].gate == "token-ledger"


@pytest.mark.long
def test_an_environment_that_cannot_be_copied_leaves_the_reward_unmeasured(tmp_path):
    code = filled(ENVIRONMENT).replace("self.calls = 0", "self.calls, self.lock = 0, __import__('threading').Lock()")
    checked = check_script(tmp_path, code)
    checked.assert_healthy(unmeasured=["reward-replay"])
    assert "cannot be copied" in checked.gate("reward-replay")["cause"]


@pytest.mark.long
def test_an_environment_whose_state_lies_outside_it_is_not_rejected(tmp_path):
    checked = check_script(tmp_path, with_state_outside())
    checked.assert_healthy(unmeasured=["reward-replay"])
    assert "keeps outside its object" in checked.gate("reward-replay")["cause"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return [next(CALLS) for _ in completions]", "not repeatable"),
        ("return [1.0] * len(completions) if next(CALLS) == trainer_state.global_step else 1 / 0", "raises"),
    ],
)
def test_an_environment_excuses_no_reward_that_does_not_read_it(tmp_path, body, cause):
    reward = f"CALLS = __import__('itertools').count()\ndef reward(completions, trainer_state, **_):\n    {body}\n"
    checked = check_script(tmp_path, with_state_outside() + reward, quick=True)
    checked.assert_rejected("reward-replay", cause)


@pytest.mark.long
def test_a_reward_that_reads_the_trainers_environments_gets_them_as_they_were(tmp_path):
    reward = "def reward(completion_ids, **_):\n    pairs = zip(trainer.environments.copy(), completion_ids)\n"
    reward += "    return [environment.calls + ids[0] % 3 for environment, ids in pairs]\n"
    check_script(tmp_path, filled(ENVIRONMENT) + reward).assert_healthy()


def with_state_outside():
    code = filled(ENVIRONMENT).replace("self.calls = 0", "self.calls, self.key = 0, id(self); SERVER[id(self)] = 0")
    code = code.replace("self.calls += 1", "SERVER[self.key] += 1").replace("* self.calls", "* SERVER[self.key]")
    return "SERVER = {}" + code
