# The full qualification: `ouro-1.4b`, trained until held-out reward must have risen. Freeze its packet first:
#   rlqual freeze gsm8k.jsonl --out gsm8k-packet --train 240 --heldout 64
model: {name: ByteDance/Ouro-1.4B-Thinking, dtype: float32, loops: 4}
packet: gsm8k-packet
reward: last-number
sampling: {samples_per_prompt: 8, temperature: 0.9, max_new_tokens: 1024}  # room to think, then to answer
training: {updates: 60, prompts_per_update: 4, split_after: 2, seed: 42, micro_batch: 1}
optimizer: {name: adamw, lr: 1e-6, betas: [0.9, 0.999], weight_decay: 0.1, clip_norm: 0.1}
objective: {kl_beta: 0.001}
workers: {count: 1, device: cuda}
arms:
  grpo: {}
  rltt: {objective: {name: rltt}}
require: [convergence]
