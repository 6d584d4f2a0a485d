"""Lets verl train on CPUs, as one of VERL_USE_EXTERNAL_MODULES: a platform, and a sampler named `plain`.

The trainer, agent loops, rewards, FSDP2 engine, losses and checkpoints stay verl's own.
"""

import contextlib
import functools
import zlib
from collections import Counter

import psutil
import ray
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import _flat_param, _init_utils
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


def returning(value):
    return staticmethod(lambda *_, **__: value)


class Memoryless:
    """`torch.cpu`, which answers for an accelerator's memory too."""

    def __getattr__(self, name):
        answers = {"get_device_name": "CPU", "mem_get_info": psutil.virtual_memory()[1::-1]}
        if name == "set_rng_state":
            return torch.set_rng_state
        if name in answers or "memory_" in name or name in ("empty_cache", "ipc_collect"):
            return returning(answers.get(name, 0))
        return getattr(torch.cpu, name)


class DeviceId(str):
    """verl uses it as a device, and as the index after a device's name."""

    __format__ = returning("0")


class Cpu(PlatformCUDA):
    device_name, vendor_name, device_module = "cpu", "generic", Memoryless()
    is_available, is_ipc_supported, device_count = returning(True), returning(False), returning(1)
    current_device, communication_backend_name = returning(DeviceId("cpu")), returning("gloo")
    nvtx_range = returning(contextlib.nullcontext())
    empty_cache = manual_seed = manual_seed_all = set_allocator_settings = set_device = synchronize = returning(None)


set_platform(Cpu())
_join = dist.init_process_group
dist.init_process_group = lambda backend=None, **keywords: _join("gloo", **keywords)  # verl names gloo twice
torch.Tensor.pin_memory = lambda tensor, *_: tensor
_init_utils._check_module_states_for_sync_module_states = lambda *_: None  # FSDP 1 wants a GPU for this
_flat_param.FlatParamHandle.to_cpu = lambda _: contextlib.nullcontext()  # and here would free what it has not moved
_critic = transformers.AutoModelForTokenClassification  # for which verl insists on flash attention
_load = _critic.from_pretrained
_critic.from_pretrained = lambda *given, **keywords: _load(*given, **keywords | {"attn_implementation": "sdpa"})

from verl.workers.rollout import base, replica  # noqa: E402 (these read the platform)


class Sampler:
    """A draw depends on the weights' version, its context and how often that came, and on no other request."""

    def __init__(self, config, path):
        from transformers import AutoModelForCausalLM

        self.config, self.version, self.asked = config, None, Counter()
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=getattr(torch, config.dtype)).eval()

    def take(self, weights, version):
        self.model.load_state_dict(weights, strict=False)
        self.version, self.asked = version, Counter()

    @torch.no_grad()
    def generate(self, prompt_ids, sampling_params, **_):
        self.asked[key := repr(prompt_ids)] += 1
        stream = torch.Generator().manual_seed(zlib.crc32(f"{self.version} {key} {self.asked[key]}".encode()))
        tokens, logprobs = [], []
        while len(tokens) < self.config.response_length and self.model.config.eos_token_id not in tokens:
            logits = self.model(torch.tensor([prompt_ids + tokens])).logits[0, -1].float()
            distribution = (logits / (sampling_params["temperature"] or 1e-3)).log_softmax(0)
            tokens.append(int(distribution.exp().multinomial(1, generator=stream)))
            logprobs.append(float(distribution[tokens[-1]]))
        asked = logprobs if sampling_params["logprobs"] else None
        return replica.TokenOutput(token_ids=tokens, log_probs=asked, extra_fields={"global_steps": self.version})

    sleep = wake_up = lambda self: None


class Replica(replica.RolloutReplica):
    async def launch_servers(self):
        self._server_address = f"plain-{self.replica_rank}"
        start = functools.partial(
            ray.remote(Sampler).options(name=self._server_address, num_cpus=0).remote, self.config
        )
        self._server_handle = start(self.model_config.path)
        self.servers = [self._server_handle]


class Sender(base.BaseRollout):
    async def update_weights(self, weights, global_steps=None, **_):
        copies = {name: tensor.detach().clone() for name, tensor in weights}
        await ray.get_actor(f"plain-{dist.get_rank()}").take.remote(copies, global_steps)

    async def resume(self, tags):
        pass

    async def release(self):
        pass


replica.RolloutReplicaRegistry.register("plain", lambda: Replica)
base._ROLLOUT_REGISTRY["plain", "async"] = "cpu_verl.Sender"
