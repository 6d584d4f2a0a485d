"""What a loop does not declare is inferred from the evidence or left unmeasured, and never fails a gate."""

import pytest

from rlqual.evidence.records import Waivers
from tests.recorder.example import check_example
from tests.support.marks import long_but

START = ", rows=ROWS, encode=list, reward=reward, declared=SETTINGS)"
LOSS = "loss = -(advantages[:, None] * logprobs * mask).sum() / mask.sum()"
MICRO_BATCH = "run.micro_batch(input_ids, None, mask, logprobs, advantages=advantages)"
CHANCES = "chances = (model(input_ids)[:, -1] / TEMPERATURE).softmax(-1)"
TOP_3 = (
    CHANCES,
    f"{CHANCES}; chances[chances < chances.topk(3).values[:, -1:]] = 0; chances /= chances.sum(1, keepdim=True)",
)
ADAM = (
    'AdamW(model.parameters(), lr=SETTINGS["optimizer"]["lr"], weight_decay=0.01)',
    "Adam(model.parameters(), 3e-3)",
)
NO_BETA = (', "kl_beta": 0.0', "")
QUICK = Waivers(quick=True)
RESTART = ("resume-recovery", "heldout-equality")
TWO_PASSES = [
    ("    rows = [ROWS[(done * PROMPTS", "    rows = [ROWS[(done // 2 * PROMPTS"),
    ("    with run.sampling", "    if done % 2 == 0:\n      with run.sampling"),
    ("    run.rollout(", "    if done % 2 == 0: run.rollout("),
]
DROPOUT = ("self.embedding(input_ids)", "nn.functional.dropout(self.embedding(input_ids), 0.1, self.training)")
REFERENCE = ("run = recorder", "import copy\nreference = copy.deepcopy(model)\nrun = recorder")
KL = (
    LOSS,
    "ref = (reference(input_ids)[:, -LENGTH - 1 : -1] / TEMPERATURE).log_softmax(-1).detach()\n"
    "    ref = ref.gather(2, input_ids[:, -LENGTH:, None])[..., 0]\n"
    f"    {LOSS} + 0.3 * (((ref - logprobs).exp() - ref + logprobs) * mask).sum() / mask.sum()",
)


def declaring(**changes):
    """Keys are written section__key; `...` leaves one out."""
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    flat = "{f'{section}.{key}': value for section, keys in SETTINGS.items() for key, value in keys.items()}"
    return "declared=SETTINGS", f"declared={{k: v for k, v in ({flat} | {dotted!r}).items() if v is not Ellipsis}}"


def inferred(checked):
    return {key: value for r in checked.judgement.results for key, value in r.measured.get("inferred", {}).items()}


def test_with_no_optional_keyword_it_qualifies_and_each_waiver_is_named(tmp_path):
    checked = check_example(tmp_path, (START, ")"), (", logprobs=drawn", ""), ('"clip_norm": 1.0', '"clip_norm": 0.05'))
    assert checked.verdict == "qualified", repr(checked)
    assert checked.judgement.waived == {
        "input-audit": "`encode=` is left out, `rows=` is left out",
        "effective-config": "`declared=` is left out",
        "data-ledger": "`rows=` is left out",
        "token-ledger": "`sampling.stop_tokens` is left out",
        "reward-replay": "`reward=` is left out",
        "logprob-agreement": "`logprobs=` is left out",
        "advantage-replay": "`objective.std` is left out",
        "gradient-replay": "`objective.aggregation` is left out",
        "update-replay": "`optimizer.lr` is left out",
    }
    assert inferred(checked)["sampling.temperature"] == 0.8
    assert inferred(checked)["optimizer.clip_norm"] == 0.05


def test_without_advantages_too(tmp_path):
    checked = check_example(tmp_path, ("flatten(), advantages,", "flatten(),"), (", advantages=advantages", ""))
    checked.assert_waived(
        "nonzero-masked-advantages", "finite-gradients", "adam-state-change", "advantage-replay", "gradient-replay"
    )


def test_a_required_gate_is_not_waived(tmp_path):
    checked = check_example(tmp_path, ("reward=reward, ", ""), require=["reward-replay"])
    assert (checked.verdict, checked.judgement.waived) == ("inconclusive", {})


@pytest.mark.long
def test_a_formula_that_we_do_not_know_is_no_waiver(tmp_path):
    checked = check_example(tmp_path, declaring(objective__aggregation=None))
    assert (checked.verdict, checked.having("unmeasured")) == ("inconclusive", {"gradient-replay", "convergence"})


def test_settings_that_the_evidence_shows_are_inferred(tmp_path):
    checked = check_example(
        tmp_path,
        ("+ 1e-6)).flatten()", "+ 3e-4)).flatten()"),
        (
            "    logits = model",
            "    mask = mask & (input_ids[:, -LENGTH:] == STOP).any(1, keepdim=True)\n    logits = model",
        ),
        ("self.embedding(input_ids)", "nn.functional.dropout(self.embedding(input_ids), 0.02, self.training)"),
        ('"clip_norm": 1.0', '"clip_norm": 0.05'),
        declaring(sampling__temperature=..., objective__std_eps=..., optimizer__clip_norm=...),
    )
    checked.assert_healthy()
    expected = {
        "sampling.temperature": 0.8,
        "objective.std_eps": 3e-4,
        "objective.mask_truncated": True,
        "model.dropout": True,
        "optimizer.clip_norm": 0.05,
    }
    assert expected.items() <= inferred(checked).items()
    assert "model.dropout is not declared" in checked.warnings


@pytest.mark.long
def test_a_declared_temperature_that_is_wrong_is_fitted_and_named(tmp_path):
    checked = check_example(tmp_path, declaring(sampling__temperature=1.0))
    checked.assert_rejected("logprob-agreement", "trainer's", "sampler's", "match temperature 0.8, and 1 is declared")
    assert checked.gate("gradient-replay")["explained_by"] == "logprob-agreement"


@pytest.mark.long
def test_a_trainer_at_another_temperature_than_its_sampler_fails_undeclared_too(tmp_path):
    checked = check_example(tmp_path, ("- 1 : -1] / TEMPERATURE", "- 1 : -1]"), declaring(sampling__temperature=...))
    checked.assert_rejected("logprob-agreement", "match temperature 0.8")


@pytest.mark.parametrize(
    ("edits", "gate", "words"),
    long_but(
        [
            ([TOP_3], "logprob-agreement", "`sampling.top_k` is not declared"),
            (
                [REFERENCE, KL, NO_BETA, (MICRO_BATCH, MICRO_BATCH[:-1] + ", ref_logprobs=ref)")],
                "gradient-replay",
                "kl_beta 0.3",
            ),
            (
                [
                    (
                        LOSS,
                        f"{LOSS} + 0.2 * ((logits.softmax(-1) * logits.log_softmax(-1)).sum(-1) * mask).sum()"
                        " / mask.sum()",
                    )
                ],
                "gradient-replay",
                "entropy_coef 0.2",
            ),
            (
                [("lambda done: 1 - done / UPDATES", "lambda done: min(done / 5, 1)")],
                "update-replay",
                "`optimizer.warmup_updates` is not declared",
            ),
            (
                [
                    (
                        "AdamW(model.parameters()",
                        "AdamW([{'params': model.head.parameters(), 'lr': 3e-9}, "
                        "{'params': [*model.parameters()][:-2]}]",
                    )
                ],
                "update-replay",
                "`optimizer.lr_scale` is not declared",
            ),
            (
                [('"token_mean"', '"constant"'), ("/ mask.sum()", "/ (32 * 100)")],
                "gradient-replay",
                "constant_length 100",
            ),
        ],
        1,
    ),
)
def test_what_an_undeclared_key_explains_is_waived_and_warned_of(tmp_path, edits, gate, words):
    checked = check_example(tmp_path, *edits, waivers=QUICK)
    checked.assert_waived(gate, *RESTART)
    assert words in checked.gate(gate)["cause"]
    assert words in checked.warnings


@pytest.mark.parametrize(
    ("edits", "gate", "words"),
    long_but(
        [
            (
                [DROPOUT, (CHANCES, "chances = (model.eval()(input_ids)[:, -1] / 0.6).softmax(-1); model.train()")],
                "logprob-agreement",
                "temperature 0.6",
            ),
            ([("chances.gather(1, input_ids[:, -1:])", "chances.amax(1, True)")], "logprob-agreement", "sampler's"),
            ([("[:, -1] / TEMPERATURE", "[:, -1] / 0.2"), (", logprobs=drawn", "")], "logprob-agreement", "likelier"),
            ([("lambda done: 1 - done / UPDATES", "lambda done: 10 + done")], "update-replay", "learning rate"),
            (
                [("-(advantages[:, None]", "-((advantages.abs() if done else advantages)[:, None]"), NO_BETA],
                "gradient-replay",
                "slopes",
            ),
            (
                [
                    *TWO_PASSES,
                    (
                        MICRO_BATCH,
                        f"old = old if done % 2 else logprobs.detach()\n    {MICRO_BATCH[:-1]}, old_logprobs=old)",
                    ),
                ],
                "gradient-replay",
                "ratio is always 1",
            ),
        ],
        3,
    ),
)
def test_a_key_left_out_waives_no_fault_that_it_does_not_explain(tmp_path, edits, gate, words):
    check_example(tmp_path, *edits, waivers=QUICK).assert_rejected(gate, words)


def test_a_sampler_that_says_that_it_never_moves_does_not_qualify(tmp_path):
    frozen = [
        ("run.sampling(model)", "run.sampling(reference)"),
        ("(model(input_ids)[:, -1]", "(reference(input_ids)[:, -1]"),
    ]
    checked = check_example(tmp_path, REFERENCE, *frozen, ("=drawn", "=drawn, policy_version=0"), waivers=QUICK)
    assert (checked.verdict, checked.having("fail")) == ("inconclusive", set())
    assert "`sampling.lag` is not declared" in checked.gate("sampler-weights")["cause"]


@pytest.mark.long
def test_a_row_drawn_twice_and_a_sampler_in_bfloat16_are_no_faults(tmp_path):
    checked = check_example(
        tmp_path,
        ("run = recorder", "ROWS[1] = ROWS[0]\nrun = recorder"),
        ("with run.sampling(model):", "with run.sampling(model), torch.autocast('cpu', torch.bfloat16):"),
        ("[:, -1] / TEMPERATURE", "[:, -1].float() / TEMPERATURE"),
        declaring(sampling__samples_per_prompt=...),
        waivers=QUICK,
    )
    checked.assert_waived(*RESTART)
    assert "sampler computes in bfloat16" in checked.warnings


@pytest.mark.long
def test_the_same_fails_once_it_is_declared(tmp_path):
    check_example(tmp_path, TOP_3, declaring(sampling__top_k=0, sampling__top_p=1.0)).assert_rejected(
        "logprob-agreement", "the filter top_k 3"
    )


@pytest.mark.long
def test_a_term_that_cannot_be_fitted_does_not_qualify(tmp_path):
    checked = check_example(tmp_path, REFERENCE, KL, NO_BETA)
    assert (checked.verdict, checked.having("fail")) == ("inconclusive", set())
    assert "declare `objective.kl_beta`" in checked.gate("gradient-replay")["cause"]


@pytest.mark.long
@pytest.mark.parametrize("old", ["old_logprobs=old", "old_logprobs=None"])
def test_a_rollout_that_serves_two_updates_under_an_undeclared_clip(tmp_path, old):
    checked = check_example(
        tmp_path,
        *TWO_PASSES,
        (
            LOSS,
            "old = old if done % 2 else logprobs.detach()\n    ratio = (logprobs - old).exp()\n"
            "    gain = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.97, 1.05) * advantages[:, None])\n"
            "    loss = -(gain * mask).sum() / mask.sum()",
        ),
        (MICRO_BATCH, f"{MICRO_BATCH[:-1]}, {old})"),
    )
    assert (checked.verdict, inferred(checked)["data.passes"]) == ("qualified", 2), repr(checked)
    assert ("clip_high 0.05" if old.endswith("old") else "no old log-prob") in checked.gate("gradient-replay")["cause"]


@pytest.mark.long
def test_right_padding_without_a_mask_keeps_its_replay_under_an_importance_weight(tmp_path):
    weighted = "weight = (logprobs.detach() - nn.utils.rnn.pad_sequence(drawn, True)).exp().clamp(max=2)\n    "
    checked = check_example(
        tmp_path,
        (LOSS, weighted + LOSS.replace("* mask)", "* weight * mask)")),
        declaring(objective__importance="token_truncate"),
    )
    checked.assert_healthy()
    assert any(len(row.tokens) > row.trained[-1] + 1 for row in checked.arm.continuous.steps[0].segments)
    assert checked.gate("gradient-replay")["measured"]["residual"] < 1e-4


@pytest.mark.long
@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_plain_adam(tmp_path, name):
    check_example(tmp_path, ADAM, declaring(optimizer__name=name, optimizer__weight_decay=0.0)).assert_healthy()


@pytest.mark.long
def test_adams_own_decay_is_not_adamws(tmp_path):
    check_example(tmp_path, ("optim.AdamW", "optim.Adam")).assert_rejected("effective-config", "declared adamw")
