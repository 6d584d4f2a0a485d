"""Real faulty loops, each rejected at its gate and named. Their healthy twins are in test_healthy.py."""

import pytest

from tests.replay.support import ONE_PASS, check_loop
from tests.support.marks import long_but

LOGPROBS, GRADIENT = "logprob-agreement", "gradient-replay"


@pytest.mark.parametrize(
    ("words", "gate", "named"),
    long_but(
        [
            (
                "patched-rms-norm",
                LOGPROBS,
                ["LlamaRMSNorm.forward is `without_the_square_root` of loop.py", "--own-model"],
            ),
            ("kernel-without-scale", LOGPROBS, ["attention kernel `fast` is `kernel` of loop.py"]),
            ("kernel-without-key-gradient", GRADIENT, ["backward pass", "attention kernel `fast`"]),
            ("bfloat16 two-passes no-ratio-clip", GRADIENT, ["clip_low inf", "clip_high inf"]),
            ("bfloat16 gradient-too-large", GRADIENT, ["1.1 times the size"]),
            ("bfloat16 backward-too-large", GRADIENT, ["right direction and 1.", "times the size"]),
            ("bfloat16 one-negated", GRADIENT, ["layers.1.self_attn.v_proj.weight", "negated"]),
            ("bfloat16 one-negated-in-backward", GRADIENT, ["layers.1.self_attn.v_proj.weight"]),
            ("unnamed-loss kernel-without-key-gradient", GRADIENT, ["not that of the loss's own slopes"]),
            ("bfloat16 no-gradient-clip", "update-replay", ["clip"]),
            ("bfloat16-weights loss-too-large", GRADIENT, ["times the size"]),
            ("bfloat16 kernel-without-scale refuses-float32", LOGPROBS, ["attention kernel `fast`"]),
            ("lora dropout patched-rms-norm", LOGPROBS, ["LlamaRMSNorm.forward"]),
            ("lora dropout kl reference-follows", LOGPROBS, ["the reference's log-probabilities"]),
            ("moe bfloat16 gradient-too-large", GRADIENT, ["1.1 times the size"]),
            ("moe bfloat16 one-negated", GRADIENT, ["v_proj.weight", "negated"]),
            ("moe bfloat16 one-negated-in-backward", GRADIENT, ["v_proj.weight"]),
            ("unnamed-loss clears-too-early", GRADIENT, ["without micro-batch 1"]),
            ("bfloat16-copy stale-copy", "sampler-weights", ["the weights of step 0"]),
            ("fsdp root-not-sharded", GRADIENT, ["lm_head.weight", "a reduction is missing"]),
        ],
        0,
        1,
        3,
        7,
    ),
)
def test_a_fault_is_rejected_and_named(tmp_path, words, gate, named):
    check_loop(tmp_path, words, quick=True).assert_rejected(gate, *named)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("words", "named"),
    long_but(
        [
            ("skips-a-backward", ["micro-batch 3 of worker 0, micro-batch 3 of worker 1 had no backward pass"]),
            ("never-syncs", []),
            ("always-syncs clears-too-early", ["without micro-batch 1 of worker 0", "dropped"]),
            ("bfloat16 last-not-synced", ["Reduce the gradients"]),
            ("bfloat16 always-syncs clears-too-early", ["without micro-batch 1 of worker 0"]),
        ],
        0,
    ),
)
def test_one_pass_in_eight_is_enough_to_name_a_lost_one(tmp_path, sharding, words, named):
    checked = check_loop(tmp_path, f"{sharding} {words}", quick=True, replay_tokens=ONE_PASS)
    if words == "never-syncs":  # FSDP2 then has no gradient at all
        named = ["a reduction is missing"] if sharding == "ddp" else ["never reduced"]
    checked.assert_rejected(GRADIENT, *named)
    replayed = [row for worker in checked.arm.continuous.workers for row in worker.replayed_updates[1].rows]
    assert (len(replayed), sum(row is not None for row in replayed)) == (16, 2)


@pytest.mark.parametrize(
    ("words", "gate", "named", "launches_again"),
    long_but(
        [
            ("own-generator forgets-generator", "resume-recovery", ["the rollouts differ", "every generator"], True),
            ("unseeded loses-a-setting", "heldout-equality", ["the restored model scores them"], False),
            ("own-generator reseeds-by-the-clock", "resume-recovery", ["rollouts differ"], True),
            ("run-id own-generator forgets-generator", "resume-recovery", ["rollouts"], True),
            ("noise forgets-rng", "resume-recovery", ["the RNG state (rng.torch)"], False),
            ("unseeded forgets-adam", "resume-recovery", ["Adam's state"], False),
            ("late-noise forgets-adam", "resume-recovery", ["Adam's state"], False),
        ],
        0,
    ),
)
def test_a_faulty_resume_is_rejected_with_no_flag(tmp_path, words, gate, named, launches_again):
    checked = check_loop(tmp_path, words)
    checked.assert_rejected(gate, *named)
    assert (checked.arm.first_resume is not None) == launches_again
