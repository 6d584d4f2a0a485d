"""The sampling that a configuration asks for, of transformers or of vLLM."""

from typing import Any

import transformers

from rlqual.adapters.trl.engine import Engine
from rlqual.adapters.trl.releases import release
from rlqual.adapters.vllm.sampling import sampling_settings
from rlqual.capture.generate_tap import other_filters, token_list
from rlqual.evidence.declaration import DeclaredSampling


def tokenizer_of(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def declared_sampling(trainer: Any) -> DeclaredSampling:
    config, stored = trainer.args, trainer.model.generation_config
    asked = {name: getattr(config, name) for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
    own = config.generation_kwargs or {}
    # A model that accepts images must not draw the token that stands for one.
    has_processor = isinstance(trainer.processing_class, transformers.ProcessorMixin) and release() > (1, 0)
    suppressed = token_list(getattr(trainer.model.config, "image_token_id", None)) if has_processor else []
    stops = token_list(tokenizer_of(trainer).eos_token_id)
    if config.use_vllm or hasattr(trainer, "eos_token_ids"):  # older releases tell `generate` of the tokenizer's alone
        stops += token_list(stored.eos_token_id)

    if config.use_vllm:
        regex = getattr(config, "vllm_structured_outputs_regex", getattr(config, "vllm_guided_decoding_regex", None))
        asked |= {"max_tokens": config.max_completion_length, "structured_outputs": regex}
        asked |= {"logit_bias": dict.fromkeys(suppressed, -100), "stop_token_ids": stops} | own
        stops = token_list(asked["stop_token_ids"]) + ([] if asked.get("ignore_eos") else stops)
        max_context, is_raw = Engine(trainer).limit_and_mode()
        return DeclaredSampling(
            samples_per_prompt=config.num_generations,
            stop_tokens=sorted(set(stops)),
            max_context=max_context,
            raw_logprobs=is_raw and not _reads_logprobs(config),
            **sampling_settings(asked.get),
        )

    asked |= {"max_new_tokens": config.max_completion_length, "neftune_noise_alpha": config.neftune_noise_alpha}
    asked |= {"eos_token_id": stops, "suppress_tokens": suppressed or None} | own
    if release(transformers) < (5,) and asked["top_k"] is None:
        asked["top_k"] = 0
    # What the script leaves open, the model's own generation config decides.
    settings = vars(stored) | {name: value for name, value in asked.items() if value is not None}
    top_k = settings.get("top_k")
    return DeclaredSampling(
        samples_per_prompt=config.num_generations,
        temperature=float(settings["temperature"]),
        top_p=float(settings.get("top_p") or 1.0),
        top_k=50 if top_k is None else max(0, top_k),  # transformers' own default
        max_new_tokens=settings.get("max_new_tokens"),
        stop_tokens=sorted(set(token_list(settings["eos_token_id"]))),
        other_filters=other_filters(settings),
        suppressed_tokens=sorted(token_list(settings.get("suppress_tokens"))),
    )


def _reads_logprobs(config: Any) -> bool:
    corrects = getattr(config, "vllm_importance_sampling_correction", False)
    return corrects or getattr(config, "off_policy_mask_threshold", None) is not None
