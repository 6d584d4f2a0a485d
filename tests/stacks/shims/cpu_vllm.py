"""vLLM on a CPU. Import it first. A server's weights come over TCP, where TRL would use NCCL; all else is real."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
os.environ.update(ENVIRONMENT)

import torch  # noqa: E402
from vllm import LLM  # noqa: E402
from vllm.distributed.utils import StatelessProcessGroup  # noqa: E402
from vllm.utils import cpu_triton_utils  # noqa: E402


def _slot_mapping(count, most, starts, positions, blocks, stride, slots, block_size, *others):
    torch.ops._C.compute_slot_mapping_kernel_impl(starts, positions, blocks, slots, block_size)


# Without Triton, vLLM 0.32 calls this kernel through a wrapper whose arguments are out of date.
cpu_triton_utils._compute_slot_mapping_kernel_impl.__code__ = _slot_mapping.__code__


class _Engine(LLM):
    """Only vLLM's GPU runner returns what its filter kept. Here that is read off all the log-probabilities."""

    def __init__(self, return_sampling_mask=False, **keywords):
        super().__init__(max_logprobs=-1, **keywords)
        self.returns_support = return_sampling_mask

    def generate(self, prompts, sampling_params, **keywords):
        if not self.returns_support:
            return super().generate(prompts, sampling_params, **keywords)
        sampling_params.logprobs = self.llm_engine.model_config.get_vocab_size()
        requests = super().generate(prompts, sampling_params, **keywords)
        for output in (output for request in requests for output in request.outputs):
            kept = [[token for token, own in place.items() if own.logprob > -1e3] for place in output.logprobs]
            output.sampling_mask = SimpleNamespace(token_ids=kept)
            output.logprobs = [
                {token: place[token]} for token, place in zip(output.token_ids, output.logprobs, strict=True)
            ]
        return requests


def colocated(dtype="float32"):
    from trl.generation import vllm_generation

    vllm_generation.LLM = partial(_Engine, dtype=dtype, enforce_eager=True, kv_cache_memory_bytes=2**26)
    return {"use_vllm": True, "vllm_max_model_length": 128, "vllm_gpu_memory_utilization": 0.05}


def served(port, group_port):
    from trl.generation import vllm_client

    def join(client, device):
        place = {"master_address": "127.0.0.1", "master_port": group_port, "rank_offset": 1, "world_size": 2}
        asked = {"init_info": place | {"packed": True}}
        with ThreadPoolExecutor(1) as pool:
            answer = pool.submit(client._post, f"{client.base_url}/init_weight_transfer_engine", json=asked)
            client.communicator = StatelessProcessGroup.create("127.0.0.1", group_port, 0, 2)
            answer.result()

    vllm_client.VLLMClient.init_communicator = join
    vllm_client.VLLMClient.close_communicator = lambda client: None
    vllm_client.packed_nccl_broadcast_producer = lambda iterator, group, **_: group.broadcast_obj(list(iterator), 0)
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": f"http://127.0.0.1:{port}"}


def receive_over_tcp():
    """In the server's worker."""
    from vllm.distributed.weight_transfer import nccl_engine

    def join(place, _):
        group = StatelessProcessGroup.create(place.master_address, place.master_port, place.rank_offset, 2)
        group.destroy = lambda: None
        return group

    nccl_engine.worker_init_process_group = join
    nccl_engine.packed_nccl_broadcast_consumer = lambda group, post_unpack_func, **_: post_unpack_func(
        group.broadcast_obj(None, 0)
    )
