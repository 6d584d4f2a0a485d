"""Broken trainers for the chain's tests, as factories of parts."""

import math

import torch

from rlqual.faults.injections.checkpoints import after_restoring
from rlqual.trainer.parts import Parts, reduce_gradients
from rlqual.trainer.policy import load_policy


def infinite_gradient():
    def reduce(worker):
        reduce_gradients(worker)
        if worker.updates_done == 1:
            worker.model.get_parameter("model.layers.2.mlp.up_proj.weight").grad[3, 5] = math.inf

    return Parts(reduce=reduce)


def resume_drops(what):
    return after_restoring(
        {
            "adam": lambda worker: worker.optimizer.state.clear(),
            "rng": lambda worker: worker.generator.manual_seed(7),
            "cursor": lambda worker: setattr(worker.data, "cursor", 0),
        }[what]
    )


def other_weights_on_rank_1():
    def load(arm, folder):
        model = load_policy(arm, folder)
        if torch.distributed.get_rank() == 1:
            weight = model.get_parameter("model.norm.weight").data
            weight[0] = weight[0].nextafter(torch.tensor(2.0))
        return model

    return Parts(load_policy=load)
