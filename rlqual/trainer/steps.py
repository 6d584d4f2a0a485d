"""The steps of a rollout and of an update that take the whole worker."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rlqual.evidence.trajectories import Trajectory
from rlqual.trainer.aggregation import Count, token_weights
from rlqual.trainer.batches import PaddedBatch, pad_samples
from rlqual.trainer.policy import trainable
from rlqual.trainer.sharding import own_part
from rlqual.trainer.worker import Worker


def stream_seeds(worker: Worker, count: int) -> list[int]:
    """For a whole rollout, and the same on every worker, so a sample does not depend on who draws it."""
    return torch.randint(2**53, (count,), generator=worker.generator).tolist()


def collate(worker: Worker, samples: Sequence[Trajectory]) -> PaddedBatch:
    prompts = [worker.task.prompt_tokens[sample.prompt_id] for sample in samples]
    return pad_samples(
        prompts,
        samples,
        pad=worker.task.pad_token,
        mask_truncated=worker.objective.mask_truncated,
        device=worker.device,
    )


def weigh_update(worker: Worker, counts: Sequence[Count]) -> list[float]:
    return token_weights(counts, worker.objective)


def accumulate(worker: Worker, loss: Tensor) -> None:
    if loss.requires_grad:  # with nothing to train, the run goes on for the gates to judge
        loss.backward()


def reduce_gradients(worker: Worker) -> None:
    if not worker.sharded:  # FSDP has summed them during the backward pass
        worker.team.sum_gradients(list(trainable(worker.model).values()))


@torch.no_grad()
def clip_gradients(worker: Worker) -> None:
    gradients = [own_part(weight.grad) for weight in worker.model.parameters() if weight.grad is not None]
    if worker.clip_norm is None or not gradients:
        return
    # Row by row and then in float64: one float32 sum over millions of squares loses several digits.
    rows = (torch.linalg.vector_norm(gradient, dim=-1, dtype=torch.float32) for gradient in gradients)
    square = torch.stack([norms.double().square().sum() for norms in rows]).sum().item()
    norm = math.sqrt(sum(worker.team.gather([square])) if worker.sharded else square)
    scale = worker.clip_norm / (norm + 1e-6)
    if scale < 1 or math.isnan(scale):
        torch._foreach_mul_(gradients, scale)


def step(worker: Worker) -> None:
    worker.optimizer.step()
    worker.scheduler.step()
