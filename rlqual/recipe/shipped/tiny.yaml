# A small random model, built on the spot: no download, and seconds of training. It tests an installation.
model: {name: tiny}
packet: sums
reward: letter-share
sampling: {samples_per_prompt: 4, max_new_tokens: 12}
training: {updates: 3, prompts_per_update: 4, micro_batch: 6}  # micro-batches cut across groups
optimizer: {lr: 1e-3}
objective: {kl_beta: 0.04}
arms:
  grpo: {}
  rltt: {objective: {name: rltt}, model: {loops: 4}}
