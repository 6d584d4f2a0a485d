"""GRPO on a small transformers model, in eight micro-batches over all workers. Its arguments name variants and faults.

python loop.py FOLDER [WORD]...; FOLDER is the model's, or `-` for a random one.
"""

import copy
import os
import sys
import uuid
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

from rlqual import recorder

FOLDER, *WORDS = sys.argv[1:]
has = set(WORDS).__contains__
PROMPTS, SAMPLES, LENGTH, ROWS_A_PASS, TEMPERATURE, STOP = 4, 4, 6, 2, 0.9, 0
BETA, PASSES, CLIP = 0.05 * has("kl"), 1 + has("two-passes"), 0.05
ROWS = [[3 + n % 7, 11 + n // 7, 2] for n in range(40)]
SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.1}
SIZES |= {"hidden_size": 64, "num_hidden_layers": 4, "initializer_range": 0.15} if has("sharp") else {}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": STOP}
DECLARED = {
    "data": {"prompts_per_rollout": PROMPTS, "shuffle": False, "updates_per_rollout": PASSES, "passes": PASSES},
    "sampling": {"samples_per_prompt": SAMPLES, "temperature": TEMPERATURE, "max_new_tokens": LENGTH, "top_k": 0},
    "sampling.stop_tokens": [STOP],
    "objective": {"aggregation": "token_mean", "std": "group_sample", "kl_beta": BETA, "entropy_coef": 0.0},
    "objective.name": None if has("unnamed-loss") else "grpo",
    "objective.clip_low": CLIP,
    "objective.clip_high": CLIP,
    "optimizer": {"name": "adamw", "lr": 3e-3, "weight_decay": 0.0, "clip_norm": 0.1},
}
if has("dynamic"):
    DECLARED["data"] |= {"drops_flat_groups": True, "prompts_per_rollout": None}
BOOKKEEPING = {"run id": uuid.uuid4().hex} if has("run-id") else {}

if "RANK" in os.environ and not dist.is_initialized():
    dist.init_process_group("gloo")
RANK, WORLD = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def without_the_square_root(self, hidden):
    return self.weight * hidden / (hidden.pow(2).mean(-1, keepdim=True) + 1e-2)


def fused_rms_norm(self, hidden):
    return nn.functional.rms_norm(hidden, self.weight.shape, self.weight, self.variance_epsilon)


def kernel(module, query, key, value, attention_mask, scaling, **_):
    if has("refuses-float32") and not (torch.is_autocast_enabled("cpu") or query.dtype == torch.bfloat16):
        raise RuntimeError("this kernel only supports fp16 and bf16")
    key, value = (tensor.repeat_interleave(module.num_key_value_groups, 1) for tensor in (key, value))
    key = key.detach() if has("kernel-without-key-gradient") else key
    scale = 1.0 if has("kernel-without-scale") else scaling
    attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale)
    return attended.transpose(1, 2).contiguous(), None


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.layers = nn.ModuleList([nn.Linear(16, 16) for _ in range(2)])

    def forward(self, input_ids):
        hidden = self.embedding(input_ids)
        for layer in self.layers:
            hidden = hidden + layer(hidden.cumsum(1)).tanh()
        return self.head(hidden)


def build():
    torch.manual_seed(int(os.environ.get("SEED", 0)))
    options = {}
    if any("kernel" in word or word == "refuses-float32" for word in WORDS):
        transformers.AttentionInterface.register("fast", kernel)
        options["attn_implementation"] = "fast"
    if has("plain"):
        return Plain()
    if FOLDER != "-":
        model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, **options)
    elif has("moe"):
        experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3MoeConfig(**SIZES, **experts))
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**SIZES), **options)
    model.config.pad_token_id = 2  # as Trainer does it, after the embedding is built
    if has("bfloat16-weights"):
        for weight in model.parameters():
            weight.data = weight.data.bfloat16()
    if has("edited-base"):
        model.model.norm.weight.data *= 1.5
    if has("lora"):
        import peft

        adapter = peft.LoraConfig(r=4, lora_dropout=0.1 * has("dropout"), target_modules=["q_proj", "v_proj"])
        if has("add-adapter"):
            model.add_adapter(adapter)
        else:
            model = peft.get_peft_model(model, adapter)
    return model


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    options = {"mesh": init_device_mesh("cpu", (WORLD,))}
    if has("bfloat16"):
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if has("checkpoint-wrapper"):
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

        model.config.use_cache = False
        apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))
    for layers in [module for module in model.modules() if isinstance(module, nn.ModuleList)]:
        for layer in layers:
            fully_shard(layer, **options)
    return model if has("root-not-sharded") else fully_shard(model, **options)


def flatten(model):
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, wrap

    options = {"use_orig_params": has("original-parameters"), "device_id": torch.device("cpu")}
    options["mixed_precision"] = MixedPrecision(torch.bfloat16, torch.float32) if has("bfloat16") else None
    policy = wrap.ModuleWrapPolicy([modeling_llama.LlamaDecoderLayer])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)


def logits_of(module, input_ids):
    with torch.autocast("cpu", torch.bfloat16, enabled=has("bfloat16") and not (has("fsdp") or has("fsdp1"))):
        output = module(input_ids, **{"output_router_logits": True} if has("router-loss") else {})
    logits_of.router_loss = getattr(output, "aux_loss", None) or 0
    return getattr(output, "logits", output).float() / TEMPERATURE


def logprobs_of(module, input_ids):
    return (
        logits_of(module, input_ids)[:, -LENGTH - 1 : -1]
        .log_softmax(-1)
        .gather(2, input_ids[:, -LENGTH:, None])[..., 0]
    )


@torch.no_grad()
def generate(input_ids):
    drawn = []
    for _ in range(LENGTH):
        chances = logits_of(sampler, input_ids)[:, -1].softmax(-1)
        input_ids = torch.cat([input_ids, torch.multinomial(chances, 1, generator=generator)], 1)
        drawn.append(chances.gather(1, input_ids[:, -1:]).log())
    stops = (input_ids[:, -LENGTH:] == STOP).int()
    return input_ids, stops.cumsum(1) - stops == 0, torch.cat(drawn, 1)


def reward(row, completion):
    if has("dynamic"):
        return float(completion[0] % 4 == row[0] % 4)
    return sum(token % 4 == row[0] % 4 for token in completion) + completion[0] / 64


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def save(folder):
    moments = [{key: local(value) for key, value in optimizer.state[weight].items()} for weight in trained]
    state = {"weights": [local(weight.data) for weight in trained], "moments": moments, "rollout": rollout}
    state |= {"done": done + 1, "rng": torch.get_rng_state(), "own": generator and generator.get_state()}
    torch.save(state | {"bookkeeping": BOOKKEEPING}, folder / f"rank-{RANK}.pt")


def load(folder):
    saved = torch.load(folder / f"rank-{RANK}.pt")
    BOOKKEEPING.update(saved["bookkeeping"])
    if has("makes-adams-state"):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        get_state_dict(model, optimizer)  # by a step with no gradient
    for weight, values, moments in zip(trained, saved["weights"], saved["moments"], strict=True):
        local(weight.data).copy_(values)
        for key, value in moments.items():
            optimizer.state[weight][key] = value if key == "step" else torch.zeros_like(weight)
            local(optimizer.state[weight][key]).copy_(value)
    if has("forgets-adam"):
        optimizer.state.clear()
    if not (has("unseeded") or has("step-seeded") or has("forgets-rng")):
        torch.set_rng_state(saved["rng"])
    if has("own-generator") and not has("forgets-generator"):
        generator.set_state(saved["own"])
    if has("reseeds-by-the-clock"):
        generator.seed()
    if has("loses-a-setting"):
        model.model.norm.variance_epsilon = 0.05
    return saved["done"], saved["rollout"]


def export(folder):
    state = {name: tensor.full_tensor() if has("fsdp") else tensor for name, tensor in model.state_dict().items()}
    if RANK == 0:
        torch.save(state, folder / "model.pt")
        reloaded = build()
        reloaded.load_state_dict(torch.load(folder / "model.pt"))
        return reloaded
    return None


def collect_until_mixed():
    model.eval()
    groups = []
    with run.sampling(sampler):
        while sum(group[-1].std() > 0 for group in groups) < PROMPTS:
            rows = [ROWS[BOOKKEEPING.setdefault("cursor", 0) % len(ROWS)]] * SAMPLES
            BOOKKEEPING["cursor"] += 1
            input_ids, mask, drawn = generate(torch.tensor(rows))
            rewards = torch.tensor([reward(rows[0], ids[-LENGTH:].tolist()) for ids in input_ids])
            groups.append((input_ids, mask, drawn, (rewards - rewards.mean()) / (rewards.std() + 1e-6), rewards))
    input_ids, mask, drawn, advantages, rewards = map(torch.cat, zip(*groups, strict=True))
    rows, others = input_ids[:, :-LENGTH].tolist(), {"completion_mask": mask, "logprobs": drawn}
    run.rollout(rows, rows, input_ids[:, -LENGTH:], rewards, advantages, **others)
    input_ids, mask, advantages = (tensor[advantages != 0] for tensor in (input_ids, mask, advantages))
    with torch.no_grad():
        old = logprobs_of(model, input_ids)
    return input_ids, mask, advantages, old, old


def collect(first):
    if has("step-seeded"):
        torch.manual_seed(1000 + first)
    rows = [row for row in ROWS[first + RANK * PROMPTS // WORLD :][: PROMPTS // WORLD] for _ in range(SAMPLES)]
    model.eval()
    if sampler is not model and not (has("stale-copy") and first):
        sampler.load_state_dict(model.state_dict())
    with run.sampling(sampler):
        input_ids, mask, drawn = generate(torch.tensor(rows))
    completions = [ids[-LENGTH:][kept].tolist() for ids, kept in zip(input_ids, mask, strict=True)]
    rewards = torch.tensor(list(map(reward, rows, completions))).view(-1, SAMPLES)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
    logprobs = [own[kept] for own, kept in zip(drawn, mask, strict=True)]
    run.rollout(rows, rows, completions, rewards.flatten(), advantages, logprobs=logprobs)
    with torch.no_grad():
        old = logprobs_of(model, input_ids)
        with model.disable_adapter() if has("kl") and not has("reference-follows") else nullcontext():
            reference = logprobs_of(model, input_ids)
    return input_ids, mask, advantages, old, reference


def synchronising(wanted):
    if has("fsdp") and not has("root-not-sharded"):
        model.set_requires_gradient_sync(wanted)
    return nullcontext() if wanted or wrapped is model else wrapped.no_sync()


def accumulate():
    tokens, losses = rollout[1].sum().float(), []
    if WORLD > 1:
        dist.all_reduce(tokens)
    parts = list(zip(*(tensor.split(ROWS_A_PASS) for tensor in rollout), strict=True))
    for number, (input_ids, mask, advantages, old, reference) in enumerate(parts):
        is_last = number == len(parts) - 1
        wanted = has("always-syncs") or is_last
        with synchronising((not is_last) if has("last-not-synced") else wanted and not has("never-syncs")):
            logprobs = logprobs_of(wrapped, input_ids)
            others = {"advantages": advantages, "old_logprobs": old, "ref_logprobs": reference if BETA else None}
            run.micro_batch(input_ids, None, mask, logprobs, **others)
            ratio, gain = (logprobs - old).exp(), advantages[:, None]
            clipped = ratio if has("no-ratio-clip") else ratio.clamp(1 - CLIP, 1 + CLIP)
            loss = -torch.minimum(ratio * gain, clipped * gain)
            loss = loss + BETA * ((reference - logprobs).exp() - (reference - logprobs) - 1)
            losses.append((loss * mask).sum() / tokens * WORLD * (1.1 if has("loss-too-large") else 1))
            losses[-1] += 0.1 * logits_of.router_loss
            if has("logs-a-gradient"):
                torch.autograd.grad(logits_of(model, input_ids).sum(), trained)
            if not (has("one-backward") or (has("skips-a-backward") and number == 2)):
                (losses[-1] * (1024 if has("scaled-loss") else 1)).backward()
        if has("clears-too-early") and number == 0:
            optimizer.zero_grad()
    if has("one-backward"):
        sum(losses).backward()


def spoil_the_gradient():
    for name, weight in model.named_parameters():
        if weight.grad is not None:
            weight.grad *= 1.1 if has("gradient-too-large") else 1 / 1024 if has("scaled-loss") else 1
            weight.grad *= -1 if has("one-negated") and "layers.1.self_attn.v_proj" in name else 1
            if has("noise") or (has("late-noise") and done >= 2):  # one unit in the last place, as from atomic adds
                noise = torch.rand(weight.shape, generator=entropy) < 0.5
                weight.grad = torch.where(noise, weight.grad.nextafter(2 * weight.grad), weight.grad)


class TooLarge(torch.autograd.Function):
    forward = staticmethod(lambda _, hidden: hidden.clone())
    backward = staticmethod(lambda _, slope: 1.1 * slope)


if has("patched-rms-norm") or has("fused-rms-norm"):
    modeling_llama.LlamaRMSNorm.forward = fused_rms_norm if has("fused-rms-norm") else without_the_square_root
sampler = model = build()
if has("bfloat16-copy"):
    sampler = copy.deepcopy(model)
    for weight in sampler.parameters():
        weight.data = weight.data.bfloat16()
if has("backward-too-large"):
    model.lm_head.register_forward_hook(lambda _, __, logits: TooLarge.apply(logits))
if has("one-negated-in-backward"):
    model.model.layers[1].self_attn.v_proj.weight.register_hook(torch.neg)
if has("fsdp1"):
    sampler, wrapped = copy.deepcopy(model), (model := flatten(model))
else:
    wrapped = shard(model) if has("fsdp") else nn.parallel.DistributedDataParallel(model) if WORLD > 1 else model
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=DECLARED["optimizer"]["lr"], weight_decay=0.0, foreach=False)
torch.manual_seed(RANK)
generator, entropy = torch.Generator().manual_seed(RANK) if has("own-generator") else None, torch.Generator()
entropy.seed()
if has("unseeded"):
    torch.seed()

exports = export if has("exports") else None
run = recorder.start(wrapped, optimizer, rows=ROWS, encode=list, reward=reward, declared=DECLARED, export=exports)
resumed = run.resume_from(None)
start, rollout = load(Path(resumed)) if resumed else (0, None)
run.ready(start, reference=model if BETA else None, state=lambda: BOOKKEEPING)
for done in range(start, 6):
    if done % PASSES == 0:
        rollout = collect_until_mixed() if has("dynamic") else collect(done // PASSES * PROMPTS)
    model.train()
    optimizer.zero_grad()
    accumulate()
    spoil_the_gradient()
    run.gradient()
    if has("fsdp1"):
        model.clip_grad_norm_(DECLARED["optimizer"]["clip_norm"])
    elif not (has("no-gradient-clip") or has("root-not-sharded")):
        nn.utils.clip_grad_norm_(trained, DECLARED["optimizer"]["clip_norm"])
    optimizer.step()
    run.end_update(save)
