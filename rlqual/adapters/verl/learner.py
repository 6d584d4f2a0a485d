"""The capture in one of verl's training workers. The driver calls its methods on all workers together."""

import copy
import functools
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rlqual.adapters.causes import reporting_errors, wrap_methods
from rlqual.adapters.verl.objective import loss_settings
from rlqual.adapters.verl.rewards import Rewards
from rlqual.adapters.verl.rollouts import StepSamples
from rlqual.adapters.vllm.weights import Piece, report_of
from rlqual.capture.architecture import has_dropout
from rlqual.capture.generate_tap import Generated
from rlqual.capture.micro_batch import MicroBatch
from rlqual.capture.script_phase import Data, ScriptPhase
from rlqual.capture.session import Session
from rlqual.errors import theirs
from rlqual.evidence.declaration import Declaration
from rlqual.models.forward import own_class, unwrapped

_ATTRIBUTE = "rlqual_learner"


def call(actor: Any, method: str, *arguments: Any) -> None:
    """Runs in the Ray actor, which holds a worker for each of its roles."""
    with reporting_errors():
        if not hasattr(actor, _ATTRIBUTE):
            workers = getattr(actor, "worker_dict", {"": actor}).values()
            setattr(actor, _ATTRIBUTE, Learner(next(own for own in workers if getattr(own, "actor", None))))
        _await_offloading()
        getattr(getattr(actor, _ATTRIBUTE), method)(*arguments)


def _await_offloading() -> None:
    """verl copies weights and moments to the host without waiting for them to arrive."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


class Learner:
    def __init__(self, worker: Any) -> None:
        self._worker, self._engine = worker, worker.actor.engine

    def begin(self, declared: Declaration, data: Data, rewards: Rewards, config_sha256: str) -> None:
        model, self._rewards = self._engine.module, rewards
        with self._engine.eval_mode():  # which brings offloaded weights back
            self._phase = ScriptPhase(
                Session.current(),
                replace(declared, model=replace(declared.model, dropout=has_dropout(model))),
                model,
                data,
                scorer=None if "reward-replay" in declared.absent else rewards,
                export=self._export,
                tokenizer=rewards.tokenizer,
                hashes={"configuration": config_sha256},
            )
        self._capture = self._phase.capture
        wrap_methods(self._engine, {"forward_step": self._forward_step, "optimizer_step": self._optimizer_step})
        wrap_methods(self._worker.actor, {"train_batch": self._train_batch})

    def ready(self, updates_done: int) -> None:
        settings: dict[str, Any] = {}
        with suppress(AttributeError, KeyError):  # a loss of the user's own may hold no configuration
            held = loss_settings(self._worker.actor.loss_fn.keywords["config"])
            settings = {f"objective.{key}": value for key, value in held.items()}
        reference = getattr(self._worker, "ref", None)
        with self._engine.eval_mode():
            self._capture.ready(
                updates_done,
                self._engine.optimizer,
                self._engine.lr_scheduler,
                reference=reference.engine.module if reference else None,
                settings=settings,
                state=lambda: {} if self._loss_scale() is None else {"loss_scale": self._loss_scale()},
            )

    def rollout(self, index: int, step: StepSamples, pieces: list[Piece], engine: str) -> None:
        """The samples count as the first worker's."""
        capture, seen = self._capture, Generated()
        for settings in step.settings:
            seen.note(report_of(pieces, capture.source.weights(), settings, engine))
        self._rewards.keys |= {(index, sample): key for sample, key in step.keys.items()}
        if notes := [note for note in step.notes if note not in capture.declared.notes]:
            capture.start.add_notes(notes[:3])
        if step.unscored:
            capture.start.add_absent("reward-replay", step.unscored)
            capture.scorer = None
        capture.rollout(step.samples if capture.rank == 0 else [], seen.report, index=index)

    def finish(self) -> None:
        with self._engine.eval_mode():
            self._phase.finish()

    def _loss_scale(self) -> float | None:
        scaler = getattr(self._engine, "scaler", None)
        return None if scaler is None else float(scaler.get_scale())

    def _forward_step(self, method: Any, micro_batch: Any, loss_function: Any, forward_only: bool) -> Any:
        watched = loss_function if forward_only else functools.partial(self._loss, loss_function)
        return method(micro_batch, loss_function=watched, forward_only=forward_only)

    def _loss(self, loss_function: Callable[..., Any], **keywords: Any) -> Any:
        """The loss gets the same values by way of our own tensor, whose slopes can then be read."""
        if "model_output" in keywords:
            with reporting_errors():
                given = keywords["model_output"]["log_probs"]
                values = given.values()  # each row's end to end; a place scores the next token
                scores = torch.cat([values.new_zeros(1), values[:-1]])[None]
                self._capture.micro_batch(_packed(keywords["data"], scores))
                same = torch.nested.nested_tensor_from_jagged(torch.cat([scores[0, 1:], values[-1:]]), given.offsets())
                keywords["model_output"] = {**keywords["model_output"], "log_probs": same}
        return loss_function(**keywords)

    def _optimizer_step(self, method: Any) -> Any:
        with reporting_errors():
            self._capture.gradient(self._loss_scale())
        return method()

    def _train_batch(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        output = method(*arguments, **keywords)
        with reporting_errors():
            _await_offloading()
            self._phase.end_update()
        return output

    def _export(self, folder: Path) -> nn.Module | None:
        """As `hf_model` among a checkpoint's contents has verl save it."""
        from transformers import AutoConfig

        self._engine.checkpoint_manager.checkpoint_save_contents = ["hf_model"]
        theirs(self._engine.checkpoint_manager.save_checkpoint, str(folder))  # the engine's own would offload
        if self._capture.rank:
            return None
        base, saved = unwrapped(self._engine.module), str(folder / "huggingface")
        config = AutoConfig.from_pretrained(saved, trust_remote_code=self._worker.actor.model_config.trust_remote_code)
        adapters = getattr(self._engine.module, "peft_config", None)
        stored = self._worker.actor.model_config.local_path if adapters else saved
        model: nn.Module = own_class(base).from_pretrained(
            stored, config=config, dtype=torch.float32, attn_implementation="sdpa"
        )
        return _with_adapter(model, adapters["default"], Path(saved)) if adapters else model


def _with_adapter(base: Any, adapter: Any, saved: Path) -> nn.Module:
    """verl saves the adapter among the base's weights, under PEFT's names."""
    from peft import get_peft_model

    model: nn.Module = get_peft_model(base, copy.deepcopy(adapter))
    for file in saved.glob("*.safetensors"):
        model.load_state_dict(load_file(file), strict=False)
    return model


def _packed(data: Any, scores: Tensor) -> MicroBatch:
    """verl's rows have no padding, so they are laid end to end."""
    ids, lengths = data["input_ids"].values()[None], data["input_ids"].offsets().diff().tolist()

    def at_the_ends(name: str) -> Tensor | None:
        if name not in data.keys():  # noqa: SIM118 (a TensorDict)
            return None
        rows = zip(data[name].unbind(), lengths, strict=True)
        return torch.cat([nn.functional.pad(row, (length - len(row), 0)) for row, length in rows])[None]

    loss_mask = at_the_ends("response_mask")
    assert loss_mask is not None
    return MicroBatch(
        ids,
        loss_mask,
        scores,
        position_ids=torch.cat([torch.arange(length) for length in lengths])[None],
        advantages=at_the_ends("advantages"),
        old_logprobs=at_the_ends("old_log_probs"),
        ref_logprobs=at_the_ends("ref_log_prob"),
        has_filler=True,
    )
