"""The example loop through `rlqual check`: as it is, with faults, and with the recorder misused."""

import subprocess
import sys

import pytest
import torch

from rlqual.capture.digests import sha256s
from rlqual.capture.session import Options
from tests.check.support import check_in, model_folder, run_plainly, warm
from tests.recorder.example import EXAMPLE, check_example
from tests.support.marks import long_but


def test_the_example_qualifies_on_every_gate_and_trains_as_it_does_without_its_added_lines(tmp_path):
    checked = check_example(tmp_path, options=Options(updates=30))
    checked.assert_healthy()

    added = [line for line in EXAMPLE.splitlines() if line.endswith("# rlqual")]
    assert len(added) <= 10
    bare = "\n".join(
        "    if True:" if "with run" in line else "" if line in added else line for line in EXAMPLE.splitlines()
    )
    for name, source in (("bare", bare), ("inert", EXAMPLE)):
        (tmp_path / "train.py").write_text(source)
        run_plainly(tmp_path, [*warm(), "--out", name])
        weights = torch.load(tmp_path / name / "state.pt")["states"][0]
        assert sha256s(weights) == checked.arm.resume.workers[0].done.state.weights


def test_importing_the_recorder_loads_nothing_heavy():
    code = (
        "import sys; from rlqual import recorder; recorder.start(None, None).gradient(); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("edit", "gate", "cause"),
    long_but(
        [
            (
                ("* mask).sum() / mask.sum()", "* mask).sum(1).div(mask.sum(1)).mean()"),
                "gradient-replay",
                "sample_mean",
            ),
            (("- 1 : -1] / TEMPERATURE", "- 1 : -1]"), "logprob-agreement", "temperature 1"),
            (('torch.set_rng_state(saved["rng"])', "pass"), "resume-recovery", "RNG"),
            (("rewards.std(1, keepdim=True)", "rewards.std()"), "advantage-replay", "batch_sample"),
            (("done * PROMPTS + place", "done + place"), "data-ledger", "declared order"),
            (
                ("range(scheduler.last_epoch, UPDATES)", "range(0 if arguments.resume else UPDATES)"),
                "resume-recovery",
                "ended after 2",
            ),
        ],
        0,
        2,
    ),
)
def test_a_fault_in_the_loop_is_rejected(tmp_path, edit, gate, cause):
    check_example(tmp_path, edit).assert_rejected(gate, cause)


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (("run.ready(scheduler.last_epoch)", ""), "call ready() once"),
        (("run.resume_from(arguments.resume)", "None"), "resume_from()"),
        (("resume_from(arguments.resume)", "resume_from('gone')"), "there is no checkpoint gone"),
        (("run.gradient()", "pass"), "call gradient()"),
        (("run.end_update(save)", "pass"), "end_update()"),
        (("run.end_update(save)", "run.end_update(lambda folder: None)"), "saved nothing"),
        (("run.micro_batch(input_ids, None, mask, logprobs, advantages=advantages)", "pass"), "call micro_batch()"),
        (("None, mask, logprobs,", "None, mask, logprobs[:, 1:],"), "`logprobs` has the shape [32, 5]"),
        (("rewards.flatten(), advantages,", "rewards, advantages,"), "`rewards` has 4 entries for 32"),
        (('"temperature": 0.8', '"temprature": 0.8'), "Did you mean `sampling.temperature`?"),
        (('"token_mean"', '"mean"'), "Choose from token_mean"),
        (('"std_eps": 1e-6', '"std_eps": "1e-6"'), "`std_eps` holds '1e-6'"),
        (("start(model, optimizer, scheduler", "start(model, scheduler, optimizer"), "`optimizer` must be"),
        (("range(scheduler.last_epoch, UPDATES)", "range(3)"), "ended by itself after 3 of 4 updates"),
    ],
)
def test_misuse_gets_a_clear_message(tmp_path, edit, said):
    checked = check_example(tmp_path, edit)
    assert checked.verdict == "inconclusive", repr(checked)
    assert said in checked.broke_off


TRANSFORMERS_LOOP = """
import torch, torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from rlqual import recorder

rank = dist.get_rank()
tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
policy = AutoModelForCausalLM.from_pretrained(MODEL)
model = torch.nn.parallel.DistributedDataParallel(policy)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(rank)
data = [{"prompt": f"Say a {n ** 3}"} for n in range(30)]
score = lambda row, ids: tokenizer.decode(ids).count("a") + 0.1 * len(ids)

def export(folder):
    policy.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)

def save(folder):
    torch.save([policy.state_dict(), optimizer.state_dict(), torch.get_rng_state(), done + 1], folder / f"{rank}.pt")

declared = {
    "sampling.samples_per_prompt": 4, "sampling.temperature": 0.9, "sampling.stop_tokens": [tokenizer.eos_token_id],
    "objective.aggregation": "sample_mean", "objective.std": "none", "optimizer.lr": 1e-3,
}
encode = lambda row: tokenizer(row["prompt"], return_tensors="pt").input_ids[0]
run = recorder.start(model, optimizer, rows=data, encode=encode, reward=score, declared=declared, export=export)
first = 0
if folder := run.resume_from(None):
    weights, moments, rng, first = torch.load(folder / f"{rank}.pt")
    policy.load_state_dict(weights), optimizer.load_state_dict(moments), torch.set_rng_state(rng)
run.ready(first)
for done in range(first, 100):
    rows = data[4 * done + 2 * rank :][:2] * 4
    batch = tokenizer([row["prompt"] for row in rows], padding=True, return_tensors="pt")
    with run.sampling(policy):
        ids = policy.generate(**batch, do_sample=True, temperature=0.9, max_new_tokens=6, **FILTER)
    new = ids[:, batch.input_ids.shape[1] :]
    ends = (new == tokenizer.eos_token_id).long()
    mask = (ends.cumsum(1) - ends == 0).long()
    rewards = torch.tensor([score(None, row[kept.bool()]) for row, kept in zip(new, mask)])
    advantages = (rewards.view(4, 2) - rewards.view(4, 2).mean(0)).flatten()
    run.rollout(rows, batch.input_ids, new, rewards, advantages, prompt_mask=batch.attention_mask, completion_mask=mask)
    attention = torch.cat([batch.attention_mask, mask], 1)
    optimizer.zero_grad()
    for part in torch.randperm(8).view(2, 4):
        logits = model(ids[part], attention[part]).logits[:, -new.shape[1] - 1 : -1] / 0.9
        logprobs = logits.log_softmax(-1).gather(2, new[part, :, None])[..., 0]
        run.micro_batch(ids[part], attention[part], mask[part].tolist(), logprobs, advantages=advantages[part])
        (-(advantages[part] * (logprobs * mask[part]).sum(1) / mask[part].sum(1)).sum() / 8).backward()
    run.gradient()
    optimizer.step()
    run.end_update(save)
"""


def check_transformers_loop(folder, *edits, processes=2, **sampling):
    source = TRANSFORMERS_LOOP
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "train.py").write_text(f"MODEL, FILTER = {model_folder()!r}, {sampling}\n{source}")
    return check_in(folder, warm(processes=processes))


def test_a_transformers_model_under_ddp_with_tiled_padded_and_shuffled_rows(tmp_path):
    checked = check_transformers_loop(tmp_path, top_k=0)
    checked.assert_healthy()
    assert "sampler_gap" in checked.gate("logprob-agreement")["measured"]
    assert "export_gap" in checked.gate("heldout-equality")["measured"]
    assert [warning.about for warning in checked.judgement.warnings] == ["reward"]  # it pays for an echo's length


@pytest.mark.long
def test_the_top_k_that_generate_applies_by_default_is_a_warning_where_none_is_declared(tmp_path):
    checked = check_transformers_loop(tmp_path)
    checked.assert_healthy()
    assert "sampling.top_k is not declared, and the run shows 50" in checked.warnings


@pytest.mark.long
def test_no_mismatch_hides_another_and_the_loops_own_log_probabilities_are_judged(tmp_path):
    checked = check_transformers_loop(
        tmp_path,
        ("optim.AdamW(", "optim.Adam("),
        ("declared = {", 'declared = {"optimizer.name": "adam", "optimizer.eps": 1e-6, "sampling.top_k": 0,'),
        ("completion_mask=mask)", "completion_mask=mask, logprobs=mask * -9.0)"),
    )
    checked.assert_rejected("effective-config", "top_k: declared 0, but the sampler used 50", "optimizer.eps")
    assert "optimizer.name" not in checked.gate("effective-config")["cause"]
    assert checked.arm.continuous.batches[0].samples[0].logprobs[0] == -9


@pytest.mark.long
def test_every_call_of_generate_is_watched(tmp_path):
    settings = "do_sample=True, temperature=0.9, max_new_tokens=6, top_k=0"
    stale = f"AutoModelForCausalLM.from_pretrained(MODEL).generate(**batch, {settings})"
    checked = check_transformers_loop(tmp_path, ("    new = ids[", f"        {stale}\n    new = ids["), top_k=0)
    checked.assert_rejected("sampler-weights", "of step 0")
    assert checked.gate("token-ledger")["status"] == "pass"  # each sample is found among twice as many draws


@pytest.mark.long
@pytest.mark.parametrize(("row", "gate"), [("ROWS[-1 - done * PROMPTS - place]", "pass"), ("[9, place, done]", "fail")])
def test_the_order_is_followed_among_more_rows_than_are_saved(tmp_path, row, gate):
    checked = check_example(
        tmp_path,
        ("run = recorder", "import rlqual.capture.start as ours\nours.MAX_SAVED_ROWS = 40\nrun = recorder"),
        ("ROWS[(done * PROMPTS + place) % len(ROWS)]", row),
        ('"shuffle": False', '"shuffle": True'),
    )
    assert checked.gate("data-ledger")["status"] == gate, repr(checked)
    assert len(checked.arm.declared.data.prompt_ids) == 40 + 16 * (gate == "pass")


def test_a_reward_of_nan_is_not_taken_for_none(tmp_path):
    nan = ("    return sum(token in row", "    return float('nan') if completion[0] == 3 else sum(token in row")
    ignored = ("    advantages = (", "    scored, rewards = rewards, rewards.nan_to_num()\n    advantages = (")
    checked = check_example(tmp_path, nan, ignored, ("rewards.flatten(), adv", "scored.flatten(), adv"))
    checked.assert_rejected("finite-gradients", "non-finite reward")


@pytest.mark.parametrize("persistent", long_but([True, False], 0))
def test_a_resume_that_loses_a_buffer(tmp_path, persistent):
    counter = f"\nmodel.register_buffer('seen', torch.zeros(1), persistent={persistent})"
    checked = check_example(
        tmp_path,
        ("model = Policy()", f"model = Policy(){counter}"),
        ("    optimizer.step()", "    model.seen += 1\n    optimizer.step()"),
        ("    load(arguments.resume)", "    load(arguments.resume)\n    model.seen.zero_()"),
    )
    checked.assert_rejected("resume-recovery", "not restored", "buffer seen")
