"""A loop on a small Llama with what real ones have. Arguments: the model's folder, then features and faults by name."""

import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from rlqual import recorder

ON = set(sys.argv[2:])
RANK, RANKS = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
PROMPTS, GROUP, TURN, PAD = 2, 4, 4, 2
ROWS = [[0, *range(10 + n, 12 + n + n % 3)] for n in range(40)]
ROWS = [row for row in ROWS for _ in range(1 + ("twice" in ON))]
WORDS = [20, 21, 22]  # the model prefers these, so that a stop sequence comes up
STOP_TOKEN, STOP_SEQUENCES = 1, [[20, 21], [22, 22]] if "stop-sequence" in ON else []
LIMIT = 2 * TURN + 2 if "tool" in ON else TURN + 2


def load_model():
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], attention_dropout=0.1 * ("dropout" in ON))
    if STOP_SEQUENCES:
        model.lm_head.register_forward_hook(
            lambda _, __, out: out.index_add(-1, torch.tensor(WORDS), (9 if "twice" in ON else 4) + out[..., :3] * 0)
        )
    return model


def reward(row, completion):
    return sum(token % 2 for token in completion) / LIMIT + 0.01 * (sum(completion) % 7)


def has_stopped(tokens, sequences=STOP_SEQUENCES):
    return any(tokens[-len(stop) :] == stop for stop in [[STOP_TOKEN], *sequences])


@torch.no_grad()
def draw(context, most, calls_a_tool=False):
    """One turn, with the sampler's log-probabilities unless `generate` is left to show them."""
    if "generate" in ON:
        settings = {"do_sample": True, "top_k": 0, "temperature": 1.0, "top_p": 1.0, "eos_token_id": STOP_TOKEN}
        if "tool-stops" in ON and calls_a_tool:
            settings["eos_token_id"] = [STOP_TOKEN, *range(20, 30)]
        if "other-stop" in ON:
            settings["eos_token_id"] = PAD
        tokens = policy.generate(torch.tensor([context]), max_new_tokens=most, **settings)[0, len(context) :].tolist()
        end = next((end for end in range(1, len(tokens)) if has_stopped(tokens[:end])), len(tokens))
        return tokens[:end], [None] * end
    tokens, logprobs = [], []
    while len(tokens) < most and not has_stopped(tokens, [] if "ignores-stop" in ON else STOP_SEQUENCES):
        chances = policy(torch.tensor([context + tokens])).logits[0, -1].softmax(-1)
        tokens.append(int(torch.multinomial(chances, 1)))
        logprobs.append(float(chances[tokens[-1]].log()))
    return tokens, logprobs


def episode(row):
    tokens, logprobs = draw(row, TURN if "tool" in ON else LIMIT, calls_a_tool=True)
    sampled, answer = [True] * len(tokens), tokens
    if "tool" in ON:
        reply = [30 + sum(tokens) % 10, STOP_TOKEN]  # a tool's turn may end as the policy's does
        answer, more = draw(row + tokens + reply, TURN + 2 * ("longer" in ON))
        tokens, logprobs = tokens + reply + answer, [*logprobs, 0.0, 0.0, *more]
        sampled += [False] * 2 + [True] * len(answer)
    finish = "stop" if has_stopped(answer) else "length"
    if "strips-stop" in ON and finish == "stop" and len(tokens) > 2:
        tokens, logprobs, sampled = tokens[:-2], logprobs[:-2], sampled[:-2]
    if "hides-stop" in ON and finish == "stop" and len(tokens) > 2:
        sampled[-1] = False
    if "abort" in ON and sum(tokens) % 5 == 0 and len(tokens) > 3:
        tokens, logprobs, sampled, finish = tokens[:2], logprobs[:2], sampled[:2], "abort"
    if "one-masked" in ON and sum(tokens) % 4 == 0:
        sampled = [False] * len(sampled)
    return {"row": row, "tokens": tokens, "logprobs": logprobs, "sampled": sampled, "finish": finish}


def laid_out(episodes):
    """Ids, positions, the loss mask and advantages, each [row, column]. A packed row holds three episodes."""
    each = 3 if "packed" in ON else 1
    rows = [[] for _ in range(0, len(episodes), each)]
    for at, one in enumerate(episodes):
        kept = [False] * len(one["row"]) + [
            (own and one["finish"] not in ("abort", "filler")) or "trains-tool" in ON for own in one["sampled"]
        ]
        ids = one["row"] + one["tokens"]
        rows[at // each] += [(ids[place], place, kept[place], one["advantage"]) for place in range(len(ids))]
    width = max(map(len, rows)) + 2
    table = torch.tensor([row + [(PAD, at, 0, 0.0) for at in range(width - len(row))] for row in rows])
    ids, positions, mask = table[..., :3].long().unbind(-1)
    return ids, positions, mask[:, 1:], table[:, 1:, 3]


def gathered(value):
    values = [value] * RANKS
    if RANKS > 1:
        dist.all_gather_object(values, value)
    return values


def save(folder):
    torch.save([policy.state_dict(), optimizer.state_dict(), torch.get_rng_state(), done + 1], folder / f"{RANK}.pt")


policy = load_model()
model = torch.nn.parallel.DistributedDataParallel(policy) if RANKS > 1 else policy
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
torch.manual_seed(RANK)
declared = {
    "training.updates": 3,
    "sampling": {"samples_per_prompt": GROUP, "temperature": 1.0, "stop_tokens": [STOP_TOKEN]},
    "sampling.max_new_tokens": None if "no-limit" in ON else TURN if "tool" in ON and "whole" not in ON else LIMIT,
    "sampling.stop_sequences": STOP_SEQUENCES,
    "objective": {"aggregation": "token_mean", "std": "none", "kl_beta": 0.0, "entropy_coef": 0.0},
    "optimizer": {"name": "adamw", "lr": 1e-3},
}
declared = {key: value for key, value in declared.items() if value is not None}
run = recorder.start(model, optimizer, rows=ROWS, encode=list, reward=reward, declared=declared)
first = 0
if folder := run.resume_from(None):
    weights, moments, rng, first = torch.load(folder / f"{RANK}.pt")
    policy.load_state_dict(weights), optimizer.load_state_dict(moments), torch.set_rng_state(rng)
run.ready(first)

for done in range(first, 3):
    rows = [row for row in ROWS[(done * RANKS + RANK) * PROMPTS :][:PROMPTS] for _ in range(GROUP)]
    if "central" in ON:
        rows = [row for row in ROWS[done * PROMPTS :][: PROMPTS * (RANK == 0)] for _ in range(GROUP)]
    with run.sampling(policy.eval()):
        episodes = list(map(episode, rows))
    rewards = torch.tensor([reward(one["row"], one["tokens"]) for one in episodes], dtype=float).view(-1, GROUP)
    advantages = (rewards - (rewards.mean() if "batch-mean" in ON else rewards.mean(1, True))).flatten().tolist()
    episodes = [one | {"advantage": advantage} for one, advantage in zip(episodes, advantages, strict=True)]
    run.rollout(
        rows,
        rows,
        [one["tokens"] for one in episodes],
        rewards.flatten(),
        [[one["advantage"] * own for own in one["sampled"]] for one in episodes] if "per-token" in ON else advantages,
        sampled_mask=[one["sampled"] for one in episodes],
        logprobs=None if "generate" in ON else [one["logprobs"] for one in episodes],
        finish=None if "no-finish" in ON else [one["finish"] for one in episodes],
    )

    everyone = [one for own in gathered(episodes) for one in own]
    if "moved" in ON:  # each rank gets as many tokens as the other
        episodes = sorted(everyone, key=lambda one: len(one["row"] + one["tokens"]))[RANK::RANKS]
    if "advantages-stay" in ON:
        episodes = [one | {"advantage": advantage} for one, advantage in zip(episodes, advantages, strict=True)]
    if "moved-twice" in ON:
        episodes[-1] = everyone[0]
    if "twice" in ON:
        episodes.reverse()
    if "filler" in ON:
        episodes.append(episodes[0] | {"finish": "filler"})
    ids, positions, mask, gains = laid_out(episodes)
    if "fading" in ON:
        gains = gains * 0.9 ** positions[:, 1:]
    whole_rows = {"attention_mask": torch.ones_like(ids)} if "attends-across" in ON else {}
    logits = model.train()(ids, position_ids=positions, use_cache=False, **whole_rows).logits[:, :-1]
    logprobs = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    given = None if "bare" in ON else [one["advantage"] for one in episodes] if "each" in ON else gains
    run.micro_batch(ids, None, mask, logprobs, position_ids=positions, advantages=given)
    optimizer.zero_grad()
    (-(gains * logprobs * mask).sum() * RANKS / sum(gathered(int(mask.sum())))).backward()
    run.gradient()
    optimizer.step()
    run.end_update(save)
