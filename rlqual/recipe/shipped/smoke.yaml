# GRPO and RLTT on a small real model. It runs on a laptop's CPU.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, revision: main, dtype: float32}
packet: sums
reward: last-number
sampling: {samples_per_prompt: 8, temperature: 0.9, top_p: 1.0, top_k: 0, max_new_tokens: 24}
training: {updates: 3, prompts_per_update: 4, micro_batch: 8, split_after: 2, seed: 42}
optimizer: {name: adamw, lr: 1e-6, betas: [0.9, 0.999], weight_decay: 0.1, clip_norm: 0.1}
objective: {name: grpo, aggregation: token_mean, kl_beta: 0.001}
workers: {count: 1, device: auto}
arms:
  grpo: {}
  rltt: {objective: {name: rltt}, model: {loops: 4}}
require: []
