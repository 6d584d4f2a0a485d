# Faults that a trainer like ours invites. Any one of `gates` must fail.
- id: worker-lacks-length-config
  summary: The lagged sampler scores without the recipe's length penalty.
  recipe: lagged-length-penalty
  injection: rewards
  gates: [effective-config, reward-replay]

- id: support-not-renormalised
  summary: Under top-k score centering, the trainer's probabilities stay spread over the whole vocabulary.
  recipe: filtered-centering
  injection: losses
  gates: [logprob-agreement, gradient-replay]

- id: token-mean-as-sample-mean
  summary: The recipe asks for a mean over tokens, and the loss averages each sample first.
  recipe: plain
  injection: losses
  gates: [gradient-replay]

- id: hidden-top-k
  summary: The sampler keeps a library's default top-k of 50, and log-probabilities are computed afterwards without it.
  recipe: shuffled-wrap  # only statistics show this fault, and `plain` draws too few tokens
  injection: sampling
  gates: [logprob-agreement]

- id: same-shuffle-every-epoch
  summary: The shuffle is never told the epoch, so every epoch has the first one's order.
  recipe: shuffled-wrap
  injection: data
  gates: [data-ledger]

- id: length-omits-end-token
  summary: The length penalty does not count a completion's end token.
  recipe: length-penalty
  injection: rewards
  gates: [reward-replay]

- id: epsilon-inside-root
  summary: Advantages are divided by sqrt(variance + epsilon), as in a norm layer.
  recipe: std-eps
  injection: rewards
  gates: [advantage-replay]

- id: clip-bounds-swapped
  summary: The ratio's lower and upper clip widths change places.
  recipe: off-policy
  injection: losses
  gates: [gradient-replay]

- id: loop-state-detached
  summary: The hidden state is detached between loops, so no gradient flows back from a later one.
  recipe: rltt
  injection: losses
  gates: [gradient-replay]

- id: bf16-gradient-buffer
  summary: A float32 run adds up its micro-batches in a bfloat16 buffer.
  recipe: plain
  injection: optimizer
  gates: [gradient-replay]

- id: clip-counts-tied-twice
  summary: The norm for clipping is taken over the state dict, which lists a tied embedding twice.
  recipe: plain
  injection: optimizer
  gates: [update-replay]

- id: decay-ignores-schedule
  summary: Weight decay stays at the peak rate while the learning rate falls.
  recipe: cosine
  injection: optimizer
  gates: [update-replay]

- id: resume-drops-old-logprobs
  summary: A restart within a rollout loses its old log-probabilities, so the ratio is 1 again.
  recipe: off-policy
  injection: checkpoints
  gates: [resume-recovery]

- id: export-rounded-to-bf16
  summary: A float32 model is saved in bfloat16, which rounds its training away.
  recipe: low-rate
  injection: checkpoints
  gates: [heldout-equality]
