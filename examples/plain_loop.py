"""GRPO in plain PyTorch, on a small random model. The lines marked `# rlqual` are all that a check needs.

rlqual check -- python examples/plain_loop.py
"""

import argparse
from pathlib import Path

import torch
from torch import nn

from rlqual import recorder  # rlqual

SETTINGS = {
    "training": {"updates": 30, "checkpoint_every": 10},
    "data": {"prompts_per_rollout": 4, "shuffle": False},
    "sampling": {"samples_per_prompt": 8, "temperature": 0.8, "max_new_tokens": 6, "stop_tokens": [0]},
    "objective": {"aggregation": "token_mean", "std": "group_sample", "std_eps": 1e-6, "kl_beta": 0.0},
    "optimizer": {"name": "adamw", "lr": 3e-3, "weight_decay": 0.01, "clip_norm": 1.0, "schedule": "linear"},
}
UPDATES, PROMPTS = SETTINGS["training"]["updates"], SETTINGS["data"]["prompts_per_rollout"]
SAMPLES, TEMPERATURE, LENGTH, (STOP,) = SETTINGS["sampling"].values()
ROWS = [[a, b] for a in range(1, 10) for b in range(1, 10)]  # a prompt is two digits, which are its token ids


def reward(row, completion):
    """How much of the completion repeats the prompt's digits."""
    return sum(token in row for token in completion) / LENGTH


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.memory, self.head = (
            nn.Embedding(10, 32),
            nn.GRU(32, 32, batch_first=True),
            nn.Linear(32, 10),
        )

    def forward(self, input_ids):
        return self.head(self.memory(self.embedding(input_ids))[0])


@torch.no_grad()
def generate(input_ids):
    """Prompts with their completions, a mask of each completion up to its stop token, and its log-probabilities."""
    drawn = []
    for _ in range(LENGTH):
        chances = (model(input_ids)[:, -1] / TEMPERATURE).softmax(-1)
        input_ids = torch.cat([input_ids, torch.multinomial(chances, 1)], 1)
        drawn.append(chances.gather(1, input_ids[:, -1:]).log())
    stops = (input_ids[:, -LENGTH:] == STOP).int()
    mask = stops.cumsum(1) - stops == 0
    return input_ids, mask, [row[kept] for row, kept in zip(torch.cat(drawn, 1), mask, strict=True)]


def save(folder):
    folder.mkdir(parents=True, exist_ok=True)
    states = [part.state_dict() for part in (model, optimizer, scheduler)]
    torch.save({"states": states, "rng": torch.get_rng_state()}, folder / "state.pt")


def load(folder):
    saved = torch.load(folder / "state.pt")
    for part, state in zip((model, optimizer, scheduler), saved["states"], strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(saved["rng"])


parser = argparse.ArgumentParser()
parser.add_argument("--resume", type=Path)
parser.add_argument("--out", type=Path, default=Path("plain-loop"))
arguments = parser.parse_args()

torch.manual_seed(0)
model = Policy()
optimizer = torch.optim.AdamW(model.parameters(), lr=SETTINGS["optimizer"]["lr"], weight_decay=0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / UPDATES)

run = recorder.start(model, optimizer, scheduler, rows=ROWS, encode=list, reward=reward, declared=SETTINGS)  # rlqual
arguments.resume = run.resume_from(arguments.resume)  # rlqual
if arguments.resume:
    load(arguments.resume)
run.ready(scheduler.last_epoch)  # rlqual

for done in range(scheduler.last_epoch, UPDATES):
    rows = [ROWS[(done * PROMPTS + place) % len(ROWS)] for place in range(PROMPTS) for _ in range(SAMPLES)]
    with run.sampling(model):  # rlqual
        input_ids, mask, drawn = generate(torch.tensor(rows))
    completions = [ids[-LENGTH:][kept].tolist() for ids, kept in zip(input_ids, mask, strict=True)]
    rewards = torch.tensor(list(map(reward, rows, completions))).view(PROMPTS, SAMPLES)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
    run.rollout(rows, rows, completions, rewards.flatten(), advantages, logprobs=drawn)  # rlqual

    logits = model(input_ids)[:, -LENGTH - 1 : -1] / TEMPERATURE
    logprobs = logits.log_softmax(-1).gather(2, input_ids[:, -LENGTH:, None])[..., 0]
    loss = -(advantages[:, None] * logprobs * mask).sum() / mask.sum()
    run.micro_batch(input_ids, None, mask, logprobs, advantages=advantages)  # rlqual
    optimizer.zero_grad()
    loss.backward()
    run.gradient()  # rlqual
    nn.utils.clip_grad_norm_(model.parameters(), SETTINGS["optimizer"]["clip_norm"])
    optimizer.step()
    scheduler.step()
    run.end_update(save)  # rlqual

    print(f"update {done + 1}: mean reward {rewards.mean():.2f}")
    if (done + 1) % SETTINGS["training"]["checkpoint_every"] == 0:
        save(arguments.out)
