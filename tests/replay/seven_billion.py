"""Captures an update of a 7B Llama as one rank of many, and prints the largest tensor that capture made.

The other ranks are not there: torch's fake process group stands in, and each is taken to say what this one does.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rlqual.capture.door import Capture
from rlqual.capture.micro_batch import MicroBatch
from rlqual.capture.replay_plan import ReplayRequest
from rlqual.capture.sampler import watch_sampler
from rlqual.evidence.declaration import Declaration
from rlqual.evidence.records import Inputs
from rlqual.evidence.trajectories import Trajectory

RANKS, OUT = 256, Path(sys.argv[1])
sent = []


def all_gather_object(values, value):
    sent.append(sum(leaf.numel() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)))
    values[:] = [value] * len(values)


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest, self.collectives = 0, []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if any(hasattr(kind, "full_tensor") for kind in types):
            return NotImplemented  # it comes again, as what it does to the shards
        result = operation(*arguments, **(keywords or {}))
        self.collectives += [str(operation)] * ("c10d" in str(operation))
        made = (leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor and not leaf.is_meta)  # no fake ones
        self.largest = max([self.largest, *(leaf.numel() for leaf in made)])
        return result


dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).bfloat16()
for unit in (*model.model.layers, model):
    fully_shard(unit, mesh=init_device_mesh("cpu", (RANKS,)))
model.to_empty(device="cpu")
for weight in model.parameters():
    weight.detach().to_local().fill_(0.01)
    weight.grad = torch.ones_like(weight)
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
samples = [Trajectory.of([1, 2], [3, 4 + at], id=at, reward=at, advantage=at - 0.5) for at in range(2)]

with mock.patch.object(dist, "all_gather_object", all_gather_object), Allocations() as seen:
    replay = ReplayRequest(OUT / "snapshots")
    capture = Capture(OUT / "continuous", "continuous", Declaration(2, 1), model, inputs=Inputs(), replay=replay)
    capture.ready(0, optimizer)
    with watch_sampler(model) as report:
        pass
    capture.rollout(samples, report)
    ids = torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]])
    capture.micro_batch(MicroBatch(ids, torch.ones(2, 2), torch.zeros(2, 2), samples=[(1, 0), (1, 1)]))
    capture.gradient()
    optimizer.step()
    capture.end_update()
    capture.checkpoint_saved()
    capture.finish()
    captured = {"largest": seen.largest, "collectives": list(seen.collectives), "tensor_elements_sent": sum(sent)}
    model.model.layers[0].self_attn.q_proj.weight.full_tensor()

print(json.dumps(captured | {"parameters": model.num_parameters(), "largest_with_a_gather": seen.largest}))
