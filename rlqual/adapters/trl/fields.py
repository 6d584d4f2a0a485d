"""Every field of `GRPOConfig` and `RLOOConfig`, by what the check makes of it."""

import dataclasses
from typing import Any

# The key of the declaration that each of these fields gives. Causes name the field.
FIELD_OF = {
    "data.passes": "num_iterations",
    "data.shuffle": "shuffle_dataset",
    "model.dropout": "disable_dropout",
    "objective.aggregation": "loss_type",
    "objective.clip_high": "epsilon_high",
    "objective.clip_low": "epsilon",
    "objective.dual_clip": "delta",
    "objective.entropy_coef": "entropy_coef",
    "objective.importance": "vllm_importance_sampling_mode",
    "objective.importance_high": "vllm_importance_sampling_clip_max",
    "objective.importance_low": "vllm_importance_sampling_clip_min",
    "objective.kl_beta": "beta",
    "objective.kl_in_reward": "beta",
    "objective.kl_times_ratio": "use_bias_correction_kl",
    "objective.mask_truncated": "mask_truncated_completions",
    "objective.name": "loss_type",
    "objective.normalize_each_reward": "multi_objective_aggregation",
    "objective.off_policy_threshold": "off_policy_mask_threshold",
    "objective.ratio_level": "importance_sampling_level",
    "objective.reference_mix": "ref_model_mixup_alpha",
    "objective.reference_sync_every": "ref_model_sync_steps",
    "objective.sapo_temperatures": "sapo_temperature_pos",
    "objective.std": "scale_rewards",
    "objective.top_entropy_quantile": "top_entropy_quantile",
    "optimizer.betas": "adam_beta1 and adam_beta2",
    "optimizer.clip_norm": "max_grad_norm",
    "optimizer.eps": "adam_epsilon",
    "optimizer.lr": "learning_rate",
    "optimizer.name": "optim",
    "optimizer.schedule": "lr_scheduler_type",
    "optimizer.warmup_updates": "warmup_steps",
    "optimizer.weight_decay": "weight_decay",
    "reward.weights": "reward_weights",
    "sampling.max_new_tokens": "max_completion_length",
    "sampling.min_p": "min_p",
    "sampling.other_filters": "generation_kwargs",
    "sampling.samples_per_prompt": "num_generations",
    "sampling.stop_strings": "generation_kwargs['stop']",
    "sampling.stop_tokens": "generation_kwargs['eos_token_id']",
    "sampling.suppressed_tokens": "generation_kwargs['suppress_tokens']",
    "sampling.temperature": "temperature",
    "sampling.top_k": "top_k",
    "sampling.top_p": "top_p",
    "model.dtype": "bf16 or fp16",
    "model.sharding": "fsdp or deepspeed",
}

# The declaration or the plan of the short run follows these, or a gate sees what they do.
REPLAYED = {name for name in FIELD_OF.values() if name.isidentifier()} | set(
    """
    accelerator_config activation_checkpointing activation_checkpointing_kwargs adam_beta1 adam_beta2 bf16
    cache_implementation cast_lm_head_to_fp32 chat_template_kwargs data_seed dataloader_drop_last dataloader_in_order
    ddp_broadcast_buffers ddp_find_unused_parameters ddp_static_graph deepspeed ds3_gather_for_generation eval_delay
    eval_on_start eval_steps eval_strategy fp16 fsdp fsdp_config full_determinism generation_batch_size
    gradient_accumulation_steps gradient_checkpointing gradient_checkpointing_kwargs ignore_data_skip
    liger_kernel_config lr_scheduler_kwargs max_prompt_length max_steps max_tool_calling_iterations model_init_kwargs
    normalize_advantages num_train_epochs optim_args pad_to_multiple_of per_device_train_batch_size
    reward_clip_range sapo_temperature_neg save_only_model save_steps save_strategy seed steps_per_generation
    sync_ref_model tf32 torch_compile torch_compile_backend torch_compile_mode transformers_continuous_batching_config
    use_cpu use_liger_kernel use_transformers_continuous_batching use_transformers_paged use_vllm vespo_k_neg
    vespo_k_pos vespo_lambda_neg vespo_lambda_pos vllm_enable_sleep_mode vllm_importance_sampling_cap
    vllm_importance_sampling_correction vllm_max_model_length vllm_mode vllm_model_impl vllm_tensor_parallel_size
    enable_jit_checkpoint remove_unused_columns trust_remote_code warmup_ratio
    """.split()  # noqa: SIM905
)

# Set to other than its default, each leaves this gate unmeasured.
UNMEASURED = {
    "auto_find_batch_size": "data-ledger",
    "neftune_noise_alpha": "logprob-agreement",
    "optim_target_modules": "update-replay",
    "parallelism_config": "gradient-replay",
    "repetition_penalty": "logprob-agreement",
    "router_aux_loss_coef": "gradient-replay",
    "use_adaptive_entropy": "gradient-replay",
    "use_liger_loss": "gradient-replay",
    "vllm_guided_decoding_regex": "logprob-agreement",
    "vllm_structured_outputs_regex": "logprob-agreement",
}

# These change no update: logs, evaluation, addresses, speed, and settings that only an unmeasured one reads.
HARMLESS = set(
    """
    average_tokens_across_devices batch_eval_metrics bf16_full_eval dataloader_multiprocessing_context
    dataloader_num_workers dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend
    ddp_bucket_cap_mb ddp_timeout debug disable_tqdm do_eval do_predict do_train
    entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target eval_accumulation_steps eval_do_concat_batches
    eval_use_gather_object fp16_full_eval greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision
    hub_strategy hub_token include_for_metrics include_num_input_tokens_seen label_names label_smoothing_factor
    length_column_name load_best_model_at_end local_rank log_completions log_completions_hub_repo log_level
    log_level_replica log_multimodal log_on_each_node log_unique_prompts logging_first_step logging_nan_inf_filter
    logging_steps logging_strategy metric_for_best_model num_completions_to_print num_generations_eval output_dir
    per_device_eval_batch_size prediction_loss_only project push_to_hub report_to
    restore_callback_states_from_checkpoint resume_from_checkpoint run_name save_on_each_node save_total_limit
    skip_memory_metrics torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id
    train_sampling_strategy use_cache vllm_gpu_memory_utilization vllm_group_port
    vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout wandb_log_unique_prompts
    """.split()  # noqa: SIM905
)


def changed(config: Any) -> list[str]:
    """The fields that differ from their defaults."""
    fields = (field for field in dataclasses.fields(config) if field.default is not dataclasses.MISSING)
    return [field.name for field in fields if getattr(config, field.name, field.default) != field.default]


def unclassed(config: Any) -> list[str]:
    """Of the fields that TRL itself adds, those of a later release that the script has set."""
    of_trl = (kind for kind in type(config).__mro__ if kind.__module__.startswith("trl."))
    own = {name for kind in of_trl for name in vars(kind).get("__annotations__", ())}
    return sorted(own.intersection(changed(config)) - REPLAYED - HARMLESS - UNMEASURED.keys())
