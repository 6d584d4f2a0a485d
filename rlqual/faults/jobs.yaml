# Scripts that go through `check`: the class named after the id, in jobs/JOB_cases.py. One of `gates` must fail, or a
# warning must match `warning`; an entry with neither is healthy. Only those with `restart` are checked in full.

# Rewards
- id: think-tag-prefilled
  summary: The chat template opens the think tag, and the format reward wants the completion to open it.
  job: trl
  gates: [reward-replay]
  warning: think_format_reward
  thread: https://github.com/huggingface/trl/issues/6966

- id: solution-as-answer
  summary: The boxed answer is compared with the whole worked solution, and never equals it.
  job: trl
  gates: [reward-replay]
  warning: accuracy
  thread: https://github.com/huggingface/trl/pull/5026

- id: unparsed-gold-pays
  summary: A gold answer that cannot be parsed pays every completion in full, and bare numbers cannot be.
  job: trl
  gates: [reward-replay]
  warning: accuracy
  thread: https://github.com/huggingface/open-r1/issues/86

- id: empty-answer-pays
  summary: An answer is right if it is part of the gold one, as an empty answer always is.
  job: trl
  gates: [reward-replay]
  warning: accuracy
  thread: https://github.com/Liuziyu77/Visual-RFT/issues/176

- id: label-cut-to-integer
  summary: The gold answer goes through int(float()), so where it is 0.5 the reward pays 0 and not 0.5.
  job: trl
  gates: [reward-replay]
  warning: accuracy
  thread: https://github.com/THUDM/slime/pull/2203

- id: substring-reward
  summary: The reward finds the answer anywhere in the text, so a list of all answers pays.
  job: trl
  warning: accuracy
  thread: https://github.com/PrimeIntellect-ai/verifiers/pull/763

- id: format-tags-stripped
  summary: The answer's tags are special tokens, so decoding drops them and the format reward is always 0.
  job: trl
  gates: [reward-replay]
  thread: https://github.com/huggingface/trl/issues/2897

- id: end-token-breaks-format
  summary: The end token is kept in the text, so a pattern that is anchored at the end never matches.
  job: loop
  gates: [reward-replay]
  warning: well_formed
  thread: https://github.com/verl-project/verl/pull/715

- id: reward-weights-ignored
  summary: The reward functions have weights, and are added up without them.
  job: loop
  gates: [reward-replay]
  thread: https://github.com/NousResearch/atropos/pull/485

- id: nearly-all-truncated
  summary: The length limit cuts nearly every completion off before its answer.
  job: trl
  gates: [mixed-reward-groups]
  warning: truncated|cut off
  thread: https://github.com/huggingface/trl/pull/5759

- id: filter-on-shaped-reward
  summary: Dynamic sampling keeps groups that are all wrong, because their length penalties differ.
  job: loop
  gates: [data-ledger]
  thread: https://github.com/NVIDIA-NeMo/RL/issues/2431

# Events of a long job
- id: evaluation-ends-dropout
  summary: The first evaluation leaves the model in eval mode, so the declared dropout is off from then on.
  job: loop
  gates: [effective-config, logprob-agreement]
  thread: https://github.com/huggingface/lerobot/issues/3668

- id: save-keeps-average
  summary: A save copies the averaged weights into the model, and training goes on from those.
  job: loop
  restart: true
  gates: [update-replay, resume-recovery]
  thread: https://github.com/harubaru/waifu-diffusion/pull/31

- id: short-batch-underscaled
  summary: The loss of an epoch's short last batch is divided by the size of a full one.
  job: loop
  gates: [gradient-replay]
  thread: https://github.com/huggingface/transformers/pull/39659

- id: warm-up-never-ends
  summary: After the warm-up, the rate stays at its peak and never decays.
  job: loop
  gates: [update-replay]
  thread: https://github.com/facebookresearch/ParlAI/pull/4384

- id: flat-batch-divides-by-zero
  summary: Advantages are divided by the batch's deviation with no epsilon, so the first batch of equal rewards is NaN.
  job: loop
  gates: [finite-gradients, advantage-replay]
  warning: std_eps|epsilon
  thread: https://github.com/thu-ml/tianshou/pull/1298

- id: reference-never-synced
  summary: The KL reference should follow the policy every 2 updates, and never moves.
  job: trl
  restart: true
  gates: [logprob-agreement]

# Masks, samplers, caches and losses
- id: mask-hides-prompt-tokens
  summary: The attention mask is made by comparing ids with the padding's, which also ends a turn inside the prompt.
  job: loop
  gates: [logprob-agreement, token-ledger]
  thread: https://github.com/huggingface/trl/pull/6357

- id: tool-tokens-trained
  summary: A tool's reply inside the completion is trained on.
  job: loop
  gates: [token-ledger]

- id: inherited-top-p
  summary: The engine takes a top-p of 0.8 from the model's files, where the job declares 1.
  job: loop
  gates: [logprob-agreement]
  thread: https://github.com/NVIDIA-NeMo/RL/issues/3497

- id: stale-prefix-cache
  summary: The sampler keeps the keys and values of the prompts' shared start from before the first update.
  job: loop
  gates: [logprob-agreement]
  thread: https://github.com/NVIDIA-NeMo/RL/pull/4018

- id: checkpoint-redraws-dropout
  summary: Gradient checkpointing draws new dropout masks in the backward pass.
  job: trl
  gates: [gradient-replay]

- id: entropy-without-gradient
  summary: The entropy bonus is in the loss, and carries no gradient.
  job: trl
  gates: [gradient-replay]
  thread: https://github.com/huggingface/trl/pull/6140

# Healthy
- id: format-not-learned-yet
  summary: A format reward is 0 for every sample, as the model has yet to find the format.
  job: trl
  thread: https://github.com/huggingface/open-r1/issues/235

- id: rewards-abstain-off-task
  summary: Of two tasks, each reward function scores one and returns None for the other, so the logs show NaN.
  job: trl
  thread: https://github.com/huggingface/trl/issues/4501

- id: reward-follows-step
  summary: By a curriculum, the right answer is not paid in the first 30% of the job.
  job: trl
  thread: https://github.com/huggingface/trl/issues/3668

- id: reward-ranks-group
  summary: The reward is a win rate within the group, so a completion has no score of its own.
  job: trl
  thread: https://github.com/huggingface/trl/pull/6680

- id: short-wrong-beats-long-right
  summary: Beside accuracy, a length reward gives a short wrong answer more than a long right one.
  job: trl
  thread: https://github.com/huggingface/open-r1/issues/360

- id: evaluation-samples-once
  summary: Evaluation draws one sample for each prompt, so its groups have no spread.
  job: trl
  restart: true
  thread: https://github.com/huggingface/trl/issues/3539

- id: reference-reset-to-policy
  summary: Every third update the reference becomes a copy of the policy, and the KL term falls to 0.
  job: loop
  restart: true
  thread: https://github.com/aburkov/theLMbook/issues/8

- id: flat-updates-skipped
  summary: A prompt whose rewards are all equal is sampled and scored, and no step is taken.
  job: loop
  thread: https://github.com/rasbt/reasoning-from-scratch/pull/186

- id: flat-groups-skipped
  summary: Groups of equal rewards skip the forward pass, and still count in the denominator.
  job: loop
  thread: https://github.com/verl-project/verl/pull/5838
