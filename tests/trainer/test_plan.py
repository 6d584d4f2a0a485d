import json
import shutil

import pytest
import torch

from rlqual.errors import InputError
from rlqual.models.folders import locate
from rlqual.models.pretrained import load_tokenizer
from rlqual.packets import Row
from rlqual.recipe.schema import Lora
from rlqual.trainer.policy import load_policy, trainable
from rlqual.trainer.task import encode_prompt
from tests.trainer.support import plan_of, tiny_arm


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"objective": {"name": "rltt"}}, "needs a looped model"),
        ({"model": {"loops": 2}, "objective": {"name": "rltt", "loop_weights": "exit_pdf"}}, "needs an exit gate"),
        ({"model": {"name": "tiny-ouro", "loop_layers": (0, 1)}}, "loops all its layers"),
        ({"sampling": {"max_new_tokens": 2048}}, "limit of 2048"),
        ({"sampling": {"stop_tokens": ("<stpo>",)}}, "not one token.*Did you mean `<stop>`"),
        ({"sampling": {"stop_tokens": ("é",)}}, "not one token"),
        ({"sampling": {"stop_tokens": (5000,)}}, "ids go from 0 to 111"),
        ({"sampling": {"top_p": 0.9}, "objective": {"score_centering": "none"}}, "support_not_bounded"),
        ({"model": {"lora": Lora(targets=("query",))}}, "model.lora.targets"),
        ({"model": {"lora": Lora(targets=("q_proj", "v_porj"))}}, "no layer named `v_porj`"),
        ({"model": {"lora": Lora(path="/no/such/adapter")}}, "has no adapter_config.json"),
    ],
)
def test_an_arm_that_cannot_run_is_refused_before_training(sections, message):
    with pytest.raises(InputError, match=message):
        plan_of(tiny_arm(**sections))


def test_the_plan_carries_pins_stop_tokens_and_the_loop_weights_own_rate():
    plan = plan_of(
        tiny_arm(
            model={"sha256": "0" * 64, "loops": 4},
            sampling={"stop_tokens": ("<stop>", "\n", 9)},
            objective={"name": "rltt", "loop_weights": "learned"},
        )
    )
    assert plan.pins == {"weight_files": "0" * 64}
    assert plan.inputs.hashes.keys() == {"packet", "reward", "source", "weight_files", "weights"}
    assert plan.declared.sampling.stop_tokens == [1, 2, 4, 9]
    assert (plan.declared.optimizer.undecayed, plan.declared.optimizer.lr_scale) == (["loop_mix"], {"loop_mix": 10})


def test_every_end_token_of_the_generation_config_stops(tmp_path):
    folder = shutil.copytree(locate("tiny"), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    assert plan_of(tiny_arm(model={"name": str(folder)})).declared.sampling.stop_tokens == [1, 7, 8]


@pytest.mark.parametrize(
    ("ending", "stops"), [("<stop>\n", [1, 2]), (" <stop><s>", [1, 2]), ("<stop></s>", [1]), (".\n", [1])]
)
def test_a_template_that_never_uses_the_named_end_token_stops_on_its_own(tmp_path, ending, stops):
    folder = shutil.copytree(locate("tiny"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}<s>{{ m.content }}" + ending + "{% endfor %}")
    assert plan_of(tiny_arm(model={"name": str(folder)})).declared.sampling.stop_tokens == stops


def test_a_prompt_goes_through_the_template_once_and_gets_one_bos():
    tokenizer = load_tokenizer(locate("tiny"))

    def shown(prompt):
        return tokenizer.decode(encode_prompt(tokenizer, Row("id", prompt, {})))

    assert shown([{"role": "user", "content": "hi"}]) == shown("hi") == shown("<s>u:hi\na:") == "<s>u:hi\na:"
    tokenizer.chat_template = None
    assert shown("hi") == "<s>hi"
    with pytest.raises(InputError, match="no chat template"):
        shown([{"role": "user", "content": "hi"}])


def test_a_saved_adapter_goes_on_training_and_must_fit(tmp_path):
    saved = load_policy(tiny_arm(model={"lora": Lora(rank=2)}, training={"seed": 7}), locate("tiny"))
    saved.save_pretrained(tmp_path)
    arm = tiny_arm(model={"lora": Lora(path=str(tmp_path))})
    torch.testing.assert_close(trainable(load_policy(arm, locate("tiny"))), trainable(saved))
    with pytest.raises(InputError, match=r"model.lora.path: does not fit"):
        load_policy(arm, locate("tiny-hrm"))
