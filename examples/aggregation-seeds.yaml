# As aggregation.yaml, but long enough to learn and with three seeds a side: is the gap in reward more than seed noise?
#   rlqual run examples/aggregation-seeds.yaml --out runs/aggregation-seeds
#   rlqual graddiff runs/aggregation-seeds
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
packet: sums
reward: last-number
sampling: {samples_per_prompt: 8, temperature: 0.9, max_new_tokens: 16}
training: {updates: 15, prompts_per_update: 4, micro_batch: 12}
optimizer: {lr: 1e-5}
arms:
  token_mean-1: {objective: {aggregation: token_mean}, training: {seed: 1}}
  token_mean-2: {objective: {aggregation: token_mean}, training: {seed: 2}}
  token_mean-3: {objective: {aggregation: token_mean}, training: {seed: 3}}
  sample_mean-1: {objective: {aggregation: sample_mean}, training: {seed: 1}}
  sample_mean-2: {objective: {aggregation: sample_mean}, training: {seed: 2}}
  sample_mean-3: {objective: {aggregation: sample_mean}, training: {seed: 3}}
require: [effective-config, data-ledger, token-ledger, reward-replay, sampler-weights, logprob-agreement,
          advantage-replay, gradient-replay, update-replay]
