"""Small verl jobs, healthy and faulty, as configuration and user code."""

from typing import NamedTuple

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
USUAL = f"""
algorithm.adv_estimator=grpo data.train_files=train.parquet data.val_files=val.parquet data.train_batch_size=4
data.max_prompt_length=32 data.max_response_length=8 data.dataloader_num_workers=0
actor_rollout_ref.model.use_remove_padding=False +actor_rollout_ref.model.override_config.attn_implementation=sdpa
{ACTOR}.strategy=fsdp2 {ACTOR}.ppo_mini_batch_size=4 {ACTOR}.ppo_micro_batch_size_per_gpu=4 {ACTOR}.optim.lr=1e-3
actor_rollout_ref.ref.strategy=fsdp2 actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=4
{ROLLOUT}.name=plain {ROLLOUT}.n=4 {ROLLOUT}.temperature=0.8 {ROLLOUT}.tensor_model_parallel_size=1
{ROLLOUT}.log_prob_micro_batch_size_per_gpu=4 {ROLLOUT}.agent.num_workers=1
reward.num_workers=1 reward.custom_reward_function.path=reward.py
transfer_queue.backend.SimpleStorage.num_data_storage_units=1
trainer.device=cpu trainer.n_gpus_per_node=1 trainer.logger=console trainer.val_before_train=False
trainer.total_training_steps=4 trainer.save_freq=2 trainer.default_local_dir=checkpoints
"""
REWARD = """
def compute_score(solution_str, **_):
    words = solution_str.split()
    return sum(word in "02468" for word in words) / (1 + len(words))
"""
TOOL = '''
from verl.tools.function_tool import function_tool

@function_tool
def add(a: int, b: int) -> str:
    """Adds two numbers.

    Args:
        a: One of them.
        b: The other.
    """
    return f"{a + b}"
'''
TOOLS = f"""
data.max_response_length=24 {ROLLOUT}.agent.default_agent_loop=tool_agent {ROLLOUT}.multi_turn.enable=True
{ROLLOUT}.multi_turn.function_tool_path=tool.py
"""


class Job(NamedTuple):
    overrides: str = ""
    reward: str = REWARD
    plugin: str = ""  # a module that every process imports with verl
    gate: str = ""  # at which it is rejected
    cause: str = ""


HEALTHY = {
    "plain": Job(f"{ACTOR}.optim.lr_scheduler_type=cosine trainer.test_freq=2"),
    "two-workers": Job(
        f"""trainer.n_gpus_per_node=2 actor_rollout_ref.model.use_remove_padding=True {ACTOR}.use_dynamic_bsz=True
        {ACTOR}.ppo_max_token_len_per_gpu=48 {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0.1
        {ACTOR}.ppo_mini_batch_size=2 {ACTOR}.ppo_epochs=2 {ACTOR}.loss_agg_mode=seq-mean-token-mean
        algorithm.rollout_correction.rollout_is=token"""
    ),
    "fsdp-1": Job(
        f"""{ACTOR}.strategy=fsdp actor_rollout_ref.ref.strategy=fsdp trainer.n_gpus_per_node=2
        {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_coef=0.1"""
    ),
    "lora": Job(
        f"""actor_rollout_ref.model.lora_rank=2 actor_rollout_ref.model.lora.merge=True
        {ACTOR}.fsdp_config.full_determinism=True {ACTOR}.fsdp_config.param_offload=True
        data.max_prompt_length=6 data.truncation=left""",
        f"import pylatexenc{REWARD}",
    ),
    "dapo": Job(
        f"""algorithm.filter_groups.enable=True algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0.05
        algorithm.norm_adv_by_std_in_grpo=False {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm
        {ACTOR}.loss_scale_factor=8 {ACTOR}.clip_ratio_high=0.28""",
        "def compute_score(solution_str, **_):\n    return float('2' in solution_str)",
    ),
    "tools": Job(f"{TOOLS} {ACTOR}.loss_agg_mode=seq-mean-token-sum {ACTOR}.entropy_coeff=0.01"),
}

SKIPS_A_TENSOR = """
import cpu_verl

def skipping(self, weights, **others):
    return send(self, (pair for pair in weights if "0.mlp.up_proj" not in pair[0]), **others)

if hasattr(cpu_verl, "Sender"):  # the sampler's own process imports the two in the other order
    send, cpu_verl.Sender.update_weights = cpu_verl.Sender.update_weights, skipping
"""
UNMASKS_TOOLS = """
from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop

async def unmasked(*given, run=ToolAgentLoop.run, **keywords):
    output = await run(*given, **keywords)
    output.response_mask = [1] * len(output.response_mask)
    return output

ToolAgentLoop.run = unmasked
"""
FAULTS = {
    "reward-raises": Job(
        reward=REWARD.replace(
            "    return", "    if '3' in words[:2]:\n        raise TimeoutError('the grader is down')\n    return"
        ),
        gate="reward-replay",
        cause="TimeoutError: the grader is down",
    ),
    "reward-counts-its-calls": Job(
        reward=f"import itertools\ncalls = itertools.count(){REWARD.rstrip()} + next(calls) / 1000\n",
        gate="reward-replay",
        cause="not repeatable",
    ),
    "one-sample-a-prompt": Job(f"{ROLLOUT}.n=1", gate="mixed-reward-groups", cause="each group holds one sample"),
    "weights-in-bfloat16": Job(
        f"{ACTOR}.fsdp_config.model_dtype=bf16 {ACTOR}.optim.lr=1e-6",
        gate="adam-state-change",
        cause="model_dtype=fp32",
    ),
    "checkpoint-without-adam": Job(
        f"{ACTOR}.checkpoint.save_contents=[model,extra]", gate="resume-recovery", cause="save_contents"
    ),
    "divided-by-the-padded-width": Job(
        f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm {ACTOR}.ppo_micro_batch_size_per_gpu=1",
        gate="gradient-replay",
        cause="loss_scale_factor",
    ),
    "correction-without-log-probabilities": Job(
        f"algorithm.rollout_correction.rollout_is=sequence {ROLLOUT}.calculate_log_probs=False",
        gate="gradient-replay",
        cause="calculate_log_probs=True",
    ),
    "keys-of-an-older-script": Job(
        f"reward_model.reward_manager=dapo {ACTOR}.grad_clip=0.1",
        gate="effective-config",
        cause="reward_model.reward_manager is set, but the trainer never reads it",
    ),
    "sync-skips-a-tensor": Job(plugin=SKIPS_A_TENSOR, gate="sampler-weights", cause="layers.0.mlp.up_proj.weight"),
    "tool-result-trained-on": Job(TOOLS, plugin=UNMASKS_TOOLS, gate="token-ledger", cause="tool tokens"),
}
