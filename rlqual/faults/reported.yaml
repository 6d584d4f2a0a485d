# Faults that people have reported in public. Any one of `gates` must fail.
- id: sampler-defaults-override
  summary: A temperature of 1 is taken for "not set", so the one in the model's folder wins.
  recipe: temperature-1
  injection: sampling
  gates: [effective-config]
  thread: https://github.com/huggingface/trl/issues/5783

- id: adam-option-dropped
  summary: The recipe's epsilon never reaches AdamW's constructor.
  recipe: adam-eps
  injection: optimizer
  gates: [effective-config]
  thread: https://github.com/nvidia-cosmos/cosmos-rl/pull/511

- id: epoch-wrap-short-batch
  summary: The last batch of an epoch comes up short, and the prompts that should fill it are skipped.
  recipe: shuffled-wrap
  injection: data
  gates: [data-ledger]
  thread: https://github.com/THUDM/slime/pull/2365

- id: shared-sampling-seed
  summary: All workers draw from the same random streams, so half of each group repeats the other half.
  recipe: two-workers
  injection: sampling
  gates: [data-ledger]
  thread: https://github.com/modelscope/ms-swift/pull/7858

- id: prompt-completion-mispaired
  summary: Training fetches each prompt by its place in the file, although sampling went in shuffled order.
  recipe: shuffled-wrap
  injection: data
  gates: [data-ledger]
  thread: https://github.com/allenai/open-instruct/pull/1483

- id: retokenised-completion
  summary: Completions travel to the trainer as text, which encodes to other tokens than were drawn.
  recipe: plain
  injection: data
  gates: [token-ledger]
  thread: https://github.com/NovaSky-AI/SkyRL/issues/123

- id: double-bos
  summary: The template begins with a BOS, and the sampler puts another before it.
  recipe: plain
  injection: sampling
  gates: [token-ledger]
  thread: https://github.com/huggingface/trl/issues/3853

- id: eos-masked-as-pad
  summary: Whatever has the pad id is masked, and so the model is never trained to stop.
  recipe: plain
  injection: data
  gates: [token-ledger]
  thread: https://github.com/huggingface/trl/pull/4970

- id: mask-shifted-by-one
  summary: The mask follows the inputs and not the targets, so it skips the first token and takes in padding.
  recipe: plain
  injection: data
  gates: [token-ledger]
  thread: https://github.com/modelscope/ms-swift/pull/8427

- id: rewards-permuted
  summary: Sorting the batch by length moves the completions and leaves their rewards behind.
  recipe: plain
  injection: rewards
  gates: [reward-replay]
  thread: https://github.com/verl-project/verl/issues/2185

- id: reward-sees-prompt
  summary: The whole sequence is decoded for scoring, so the prompt earns the format bonus.
  recipe: format-bonus
  injection: rewards
  gates: [reward-replay]
  thread: https://github.com/verl-project/verl/pull/459

- id: sampler-never-updated
  summary: Each weight sync is followed by a reload of the initial model.
  recipe: own-sampler
  injection: sampling
  gates: [sampler-weights]
  thread: https://github.com/huggingface/trl/issues/5312

- id: sampler-ignores-adapter
  summary: The adapter is switched off for sampling, so rollouts never reflect what was learnt.
  recipe: lora
  injection: sampling
  gates: [sampler-weights]
  thread: https://github.com/unslothai/unsloth/pull/8701

- id: trainer-ignores-temperature
  summary: The loss scores tokens at temperature 1, whatever they were drawn at.
  recipe: temperature-0.7
  injection: losses
  gates: [logprob-agreement]
  thread: https://github.com/huggingface/trl/pull/3029

- id: attention-mask-dropped
  summary: The loss's forward pass treats left padding as part of the prompt.
  recipe: padded
  injection: losses
  gates: [logprob-agreement]
  thread: https://github.com/huggingface/trl/pull/2708

- id: dropout-in-scoring
  summary: After sampling, the model goes into training mode, which turns its dropout on.
  recipe: plain
  injection: losses
  gates: [logprob-agreement]
  thread: https://github.com/huggingface/trl/issues/3500

- id: reward-error-becomes-zero
  summary: Every call of the reward fails, and a handler turns each failure into a score of 0.
  recipe: plain
  injection: rewards
  gates: [mixed-reward-groups]
  thread: https://github.com/verl-project/verl/pull/5635

- id: groups-interleaved
  summary: The batch cycles through its prompts, yet neighbours are taken for a group.
  recipe: plain
  injection: rewards
  gates: [advantage-replay]
  thread: https://github.com/PrimeIntellect-ai/prime-rl/pull/600

- id: unscored-counts-as-zero
  summary: A reward of None is read as 0, and shifts its group's baseline.
  recipe: partly-unscored
  injection: rewards
  gates: [advantage-replay]
  thread: https://github.com/huggingface/trl/pull/5902

- id: stop-token-unrecognised
  summary: Only the first stop token counts as an ending, so completed samples are masked as cut off.
  recipe: two-stop-tokens
  injection: sampling
  gates: [nonzero-masked-advantages]
  thread: https://github.com/huggingface/trl/pull/7039

- id: empty-mask-nan
  summary: An update in which every sample is masked takes a mean over no tokens.
  recipe: often-truncated
  injection: losses
  gates: [finite-gradients]
  thread: https://github.com/unslothai/unsloth-zoo/pull/1286

- id: wrong-window-normaliser
  summary: An update on half of a rollout is divided by the tokens of both halves.
  recipe: off-policy-decay
  injection: losses
  gates: [gradient-replay]
  thread: https://github.com/huggingface/trl/pull/6024

- id: mean-of-microbatch-means
  summary: Micro-batches count equally, however many tokens they hold.
  recipe: plain
  injection: losses
  gates: [gradient-replay]
  thread: https://github.com/huggingface/trl/pull/5890

- id: per-worker-token-mean
  summary: Workers count equally, however many tokens they hold.
  recipe: two-workers
  injection: losses
  gates: [gradient-replay]
  thread: https://github.com/PrimeIntellect-ai/prime-rl/pull/2562

- id: zero-grad-each-microbatch
  summary: Each micro-batch wipes out the gradient of those before it.
  recipe: plain
  injection: optimizer
  gates: [gradient-replay]
  thread: https://github.com/pytorch/torchtitan/pull/3575

- id: gradients-not-reduced
  summary: Workers never exchange gradients, and their models drift apart.
  recipe: two-workers
  injection: optimizer
  gates: [gradient-replay]
  thread: https://github.com/jingyaogong/minimind/issues/853

- id: kl-detached
  summary: The KL penalty shows in the loss's value and is missing from its gradient.
  recipe: plain
  injection: losses
  gates: [gradient-replay]
  thread: https://github.com/allenai/open-instruct/issues/530

- id: adapter-frozen
  summary: PEFT loads a saved adapter frozen unless told otherwise, and nobody tells it.
  recipe: saved-lora
  injection: optimizer
  gates: [finite-gradients, adam-state-change]
  thread: https://github.com/huggingface/trl/issues/6700

- id: bf16-update-rounded-away
  summary: The only copy of the weights is in bfloat16, which is too coarse to hold a step.
  recipe: bfloat16
  injection: optimizer
  gates: [update-replay]
  thread: https://github.com/areal-project/AReaL/issues/1292

- id: schedule-runs-too-fast
  summary: The decay is laid out in rollouts and stepped in updates, so the rate is 0 by half-way.
  recipe: off-policy-decay
  injection: optimizer
  gates: [update-replay]
  thread: https://github.com/NovaSky-AI/SkyRL/pull/873

- id: resume-drops-optimizer
  summary: After a restart, Adam has forgotten its moments and its step count.
  recipe: plain
  injection: checkpoints
  gates: [resume-recovery]
  thread: https://github.com/thinking-machines-lab/tinker-feedback/issues/127

- id: resume-moves-reference
  summary: After a restart, the KL penalty pulls towards the checkpoint and not the initial model.
  recipe: plain
  injection: checkpoints
  gates: [resume-recovery]
  thread: https://github.com/NVIDIA-NeMo/RL/issues/2955

- id: resume-reseeds-rng
  summary: Seeding runs after the restore, so the first rollout's random numbers come round again.
  recipe: plain
  injection: checkpoints
  gates: [resume-recovery]
  thread: https://github.com/modelscope/ms-swift/pull/9935

- id: resume-skips-epoch
  summary: A restart between epochs finds the new epoch already spent, and ends as if all were done.
  recipe: two-epochs
  injection: checkpoints
  gates: [resume-recovery]
  thread: https://github.com/verl-project/verl/pull/5725

- id: export-omits-adapter
  summary: The adapter is taken off for the export where it should be merged in.
  recipe: lora
  injection: checkpoints
  gates: [heldout-equality]
  thread: https://github.com/verl-project/verl/issues/7285

- id: loss-sign-flipped
  summary: One minus sign too many makes the policy learn what scores worst.
  recipe: learning
  injection: losses
  gates: [convergence, gradient-replay]
  thread: https://github.com/fla-org/flash-linear-attention/issues/1073
