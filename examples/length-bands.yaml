# A right answer keeps its full reward up to 4 generated tokens, and half of it from 20 on.
#   rlqual run examples/length-bands.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
packet: sums
reward: last-number
shaping:
  length_bonus:
    profile_band: {enabled: true, defaults: {total: {a: 4, b: 20, f: 0.5}}}
sampling: {samples_per_prompt: 8, temperature: 0.9, max_new_tokens: 24}
training: {updates: 3, prompts_per_update: 4}
objective: {std: none}  # dividing by the group's deviation would erase the size of the penalty
require: [effective-config, data-ledger, token-ledger, reward-replay, sampler-weights, logprob-agreement,
          advantage-replay, gradient-replay, update-replay]
