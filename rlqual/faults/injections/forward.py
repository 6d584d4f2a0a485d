"""Faults in the forward pass that the loss is computed from."""

import itertools
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from rlqual.evidence.trajectories import Trajectory
from rlqual.models.forward import damped_loop
from rlqual.trainer.batches import PaddedBatch
from rlqual.trainer.logprobs import Scores, Scoring, score_tokens
from rlqual.trainer.parts import Parts
from rlqual.trainer.sampler import generate


def trainer_ignores_temperature() -> Parts:
    def score(model: nn.Module, batch: PaddedBatch, scoring: Scoring) -> Scores:
        return score_tokens(model, batch, replace(scoring, temperature=1.0))

    return Parts(score_tokens=score)


def attention_mask_dropped() -> Parts:
    def score(model: nn.Module, batch: PaddedBatch, scoring: Scoring) -> Scores:
        bare = replace(batch, attention_mask=torch.ones_like(batch.attention_mask), position_ids=None)
        return score_tokens(model, bare, scoring)

    return Parts(score_tokens=score)


def dropout_in_scoring() -> Parts:
    def then_back_to_training(model: nn.Module, *rest: Any) -> list[Trajectory]:
        generations = generate(model.eval(), *rest)
        model.train()
        return generations

    return Parts(generate=then_back_to_training, generate_heldout=then_back_to_training)


def support_not_renormalised() -> Parts:
    def score(model: nn.Module, batch: PaddedBatch, scoring: Scoring) -> Scores:
        return score_tokens(model, batch, replace(scoring, renormalise=False))

    return Parts(score_tokens=score)


def loop_state_detached() -> Parts:
    def score(model: nn.Module, batch: PaddedBatch, scoring: Scoring) -> Scores:
        loop, calls = damped_loop(model), itertools.count()
        assert loop is not None

        def cut(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
            return (inputs[0].detach(), *inputs[1:]) if next(calls) else inputs

        with loop.block[0].register_forward_pre_hook(cut):
            return score_tokens(model, batch, scoring)

    return Parts(score_tokens=score)
