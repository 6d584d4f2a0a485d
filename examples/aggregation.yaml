# Does the loss weigh each token alike, or each sample? The arms differ in nothing else.
#   rlqual run examples/aggregation.yaml --out runs/aggregation
#   rlqual graddiff runs/aggregation
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
packet: sums
reward: last-number
sampling: {samples_per_prompt: 8, temperature: 0.9, max_new_tokens: 24}
training: {updates: 3, prompts_per_update: 4, micro_batch: 12}  # cuts across groups, so that no two formulas tie
arms:
  token_mean: {objective: {aggregation: token_mean}}
  sample_mean: {objective: {aggregation: sample_mean}}
require: [effective-config, data-ledger, token-ledger, reward-replay, sampler-weights, logprob-agreement,
          advantage-replay, gradient-replay, update-replay]
