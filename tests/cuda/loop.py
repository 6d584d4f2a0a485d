"""A recorder loop on a random transformers model in mixed precision: python loop.py SHAPE DEVICE NEW_TOKENS UPDATES.

Run by itself, it prints its peak memory, as a check's workers record theirs.
"""

import json
import os
import sys

import torch
from transformers import AutoModelForCausalLM

from rlqual import recorder
from rlqual.capture.readback import peak_memory
from tests.cuda.reward import even_share
from tests.cuda.shapes import random_model, stop_tokens

shape, device, length, updates = *sys.argv[1:3], *map(int, sys.argv[3:])
PROMPTS, SAMPLES, RATE = 2, 4, 1e-5
ROWS = [[2 + (row * 7 + place * row) % 200 for place in range(16)] for row in range(24)]
STOPS = stop_tokens(shape)
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
generators = torch.cuda if device == "cuda" else torch
model = random_model(shape, device)
optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)


def save(folder):
    torch.save([model.state_dict(), optimizer.state_dict(), generators.get_rng_state(), done + 1], folder / "state.pt")


def export(folder):
    model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False).to(device)


declared = {
    "sampling": {"samples_per_prompt": SAMPLES, "max_new_tokens": length, "stop_tokens": STOPS, "top_k": 0},
    "objective": {"aggregation": "token_mean", "std": "none", "kl_beta": 0.0, "entropy_coef": 0.0},
    "optimizer": {"name": "adamw", "lr": RATE},
    "model": {"dtype": "bfloat16"},
}
run = recorder.start(
    model,
    optimizer,
    rows=ROWS,
    encode=list,
    reward=lambda _, ids: even_share([ids])[0],
    declared=declared,
    export=export,
)
first = 0
if folder := run.resume_from(None):
    weights, moments, state, first = torch.load(folder / "state.pt", "cpu", mmap=True)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    generators.set_rng_state(state.clone())
run.ready(first)

for done in range(first, updates):
    rows = [row for row in ROWS[done * PROMPTS :][:PROMPTS] for _ in range(SAMPLES)]
    prompts = torch.tensor(rows, device=device)
    with run.sampling(model), torch.autocast(device, torch.bfloat16):
        settings = {"do_sample": True, "top_k": 0, "max_new_tokens": length, "eos_token_id": STOPS, "pad_token_id": 0}
        ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
    new = ids[:, prompts.shape[1] :]
    ends = torch.isin(new, torch.tensor(STOPS, device=device)).long()
    mask = ends.cumsum(1) - ends == 0
    rewards = torch.tensor(even_share([row[kept].tolist() for row, kept in zip(new, mask, strict=True)]), device=device)
    advantages = (rewards.view(PROMPTS, -1) - rewards.view(PROMPTS, -1).mean(1, keepdim=True)).flatten()
    run.rollout(rows, prompts, new, rewards, advantages, completion_mask=mask)

    with torch.autocast(device, torch.bfloat16):
        logits = model(ids, logits_to_keep=new.shape[1] + 1).logits[:, :-1]
    logprobs = logits.float().log_softmax(-1).gather(2, new[..., None])[..., 0]
    run.micro_batch(ids, None, mask, logprobs, advantages=advantages)
    optimizer.zero_grad()
    (-(advantages[:, None] * logprobs * mask).sum() / mask.sum()).backward()
    run.gradient()
    optimizer.step()
    run.end_update(save)

print(json.dumps({"parameters": model.num_parameters(), **peak_memory(model.device)}))
