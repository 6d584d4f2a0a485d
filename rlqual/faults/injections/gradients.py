"""Faults in accumulating, reducing and clipping gradients."""

import torch
from torch import Tensor

from rlqual.trainer.parts import Parts
from rlqual.trainer.steps import accumulate
from rlqual.trainer.worker import Worker


def zero_grad_each_microbatch() -> Parts:
    def clearing_first(worker: Worker, loss: Tensor) -> None:
        worker.optimizer.zero_grad()
        accumulate(worker, loss)

    return Parts(accumulate=clearing_first)


def gradients_not_reduced() -> Parts:
    def keep_local(worker: Worker) -> None:
        for gradient in _gradients(worker):
            gradient.mul_(worker.team.size)  # the size it has in a trainer that means to average the workers

    return Parts(reduce=keep_local)


def bf16_gradient_buffer() -> Parts:
    def into_narrow_buffer(worker: Worker, loss: Tensor) -> None:
        accumulate(worker, loss)
        for gradient in _gradients(worker):
            gradient.copy_(gradient.bfloat16())

    return Parts(accumulate=into_narrow_buffer)


def clip_counts_tied_twice() -> Parts:
    def clip(worker: Worker) -> None:
        assert worker.clip_norm is not None
        named = worker.model.state_dict(keep_vars=True).values()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in named if weight.grad is not None])
        torch.nn.utils.clip_grads_with_norm_(worker.model.parameters(), worker.clip_norm, norm)

    return Parts(clip=clip)


def _gradients(worker: Worker) -> list[Tensor]:
    return [weight.grad for weight in worker.model.parameters() if weight.grad is not None]
