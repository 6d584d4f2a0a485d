# As `smoke`, but long and fast enough that held-out reward must rise.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
packet: sums
reward: last-number
sampling: {samples_per_prompt: 8, temperature: 0.9, max_new_tokens: 16}
training: {updates: 15, prompts_per_update: 4, split_after: 2, seed: 42}
optimizer: {name: adamw, lr: 1e-5}
evaluation: {samples_per_prompt: 16}
arms:
  grpo: {}
  rltt: {objective: {name: rltt}, model: {loops: 4}}
require: [convergence]
