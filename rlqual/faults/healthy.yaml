# Correct runs that people take for broken ones. Each must qualify.
- id: loss-zero
  summary: Centred advantages add up to a loss of 0, which still has a gradient.
  recipe: sample-mean
  thread: https://github.com/huggingface/trl/issues/3452

- id: kl-zero-at-start
  summary: The policy starts as its own reference, so the KL term starts at 0 and can only grow.
  recipe: plain
  thread: https://github.com/huggingface/trl/issues/2703

- id: ratio-always-one
  summary: With one update for each rollout, no ratio leaves 1 and no token is clipped.
  recipe: plain
  thread: https://github.com/huggingface/trl/issues/2769

- id: negative-loss
  summary: The loss's sign only says whether long or short samples did better, and it goes both ways.
  recipe: no-kl
  thread: https://github.com/modelscope/ms-swift/issues/3579

- id: no-reference-model
  summary: Without a KL term, no reference is loaded and none is reported.
  recipe: no-kl
  thread: https://github.com/huggingface/trl/issues/4040

- id: warmup-lr-zero
  summary: Warm-up begins at a rate of 0, so the first update leaves every weight in place.
  recipe: warm-up
  thread: https://github.com/verl-project/verl/issues/3674

- id: lora-a-zero-gradient
  summary: A new adapter's B is 0, so its A gets no gradient in the first update.
  recipe: lora

- id: one-flat-group
  summary: One prompt's samples all score the same, and teach nothing.
  recipe: flat-group

- id: one-flat-step
  summary: One update has no signal at all, and Adam's momentum carries the weights on.
  recipe: flat-step
  thread: https://github.com/huggingface/trl/issues/3857

- id: flat-group-residue
  summary: In float32, a group of equal rewards gets advantages that are not quite 0.
  recipe: flat-group
  injection: harmless
  thread: https://github.com/verl-project/verl/pull/4598

- id: bf16-logprob-gap
  summary: In bfloat16, decoding with a cache and scoring in one pass round differently.
  recipe: bfloat16
  thread: https://github.com/huggingface/transformers/issues/31267

- id: logged-norm-above-limit
  summary: The gradient's norm is recorded before clipping, and is far over the limit.
  recipe: plain
  thread: https://github.com/huggingface/open-r1/issues/609

- id: tied-weights-one-name
  summary: The sampler lists the tied output head as a tensor of its own, and the trainer does not.
  recipe: own-sampler
  thread: https://github.com/NVIDIA-NeMo/labs-molt/pull/26

- id: rotary-left-padding
  summary: With no position ids, padding shifts every position, which rotary attention does not notice.
  recipe: padded
  injection: harmless
  thread: https://github.com/huggingface/trl/issues/6800
