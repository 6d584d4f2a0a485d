"""What accelerate and DeepSpeed do only on a GPU, turned on for a CPU. Sharding and scaling are their own."""

import os

import torch


def shard_over_gloo():
    """With `use_cpu=True`, a request for FSDP or ZeRO 3 trains unsharded."""
    from accelerate import DistributedType, PartialState
    from transformers import training_args

    training_args.is_torch_bf16_gpu_available = lambda: True
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_GPU)
    return {"use_cpu": False, "dataloader_pin_memory": False}


def scale_losses(accelerator, **scaler):
    """With `fp16=True`, a CPU trains in float32."""
    accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", **scaler)


def zero(stage, fp16=None, **sections):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile an all-reduce of its own
    from_the_arguments = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
    config = (
        dict.fromkeys((*from_the_arguments, "gradient_clipping"), "auto") | {"bf16": {"enabled": "auto"}} | sections
    )
    buckets = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5, "stage3_param_persistence_threshold": 40}
    config["zero_optimization"] = {"stage": stage} | buckets | sections.get("zero_optimization", {})
    if fp16:
        config["fp16"] = {"enabled": True, **fp16}
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return {"deepspeed": config, "fp16": bool(fp16)} | (shard_over_gloo() if stage == 3 else {})
