# Score centering under top-p and top-k, with a sampler that runs one rollout behind the learner.
#   rlqual run examples/score-centering.yaml
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
packet: sums
reward: last-number
sampling:
  samples_per_prompt: 8
  temperature: 0.9
  max_new_tokens: 24
  top_p: 0.9
  top_k: 64        # bounds the support, so that all of it is among the recorded candidates
  candidates: 128
  lag: 1
training: {updates: 4, prompts_per_update: 4, split_after: 2}  # rollouts 3 and 4 come from trained weights
optimizer: {lr: 1e-5}
objective:
  score_centering: tis
  std: none
  aggregation: token_mean
  kl_beta: 0       # the policy is renormalised over the sampler's support, and a reference would not be
require: [effective-config, data-ledger, token-ledger, reward-replay, sampler-weights, logprob-agreement,
          advantage-replay, gradient-replay, update-replay]
