"""Wraps a trainer's methods on the instance, where a subclass's overrides are seen too, and steers its phase."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import TrainerCallback

from rlqual.adapters.causes import reporting_errors, wrap_methods
from rlqual.adapters.trl import rollouts
from rlqual.adapters.trl.declaration import live_settings
from rlqual.adapters.trl.engine import Engine
from rlqual.adapters.trl.export import can_export, export
from rlqual.adapters.trl.releases import is_rloo
from rlqual.adapters.trl.rewards import Rewards
from rlqual.adapters.trl.sampling import tokenizer_of
from rlqual.adapters.trl.setup import set_up
from rlqual.adapters.trl.short_run import encode
from rlqual.capture import RECORDING_VARIABLE
from rlqual.capture.generate_tap import watch_generate
from rlqual.capture.prompts import name_of
from rlqual.capture.roll_call import call_the_roll
from rlqual.capture.script_phase import ScriptPhase
from rlqual.capture.session import Session
from rlqual.errors import RecorderError, theirs
from rlqual.tensors.shards import stock_name
from rlqual.tensors.zero import ZeroOptimizer

_UNCOPIED = "the rewards read environments that cannot be copied, so their state at the time is lost"


def observe(trainer: Any, train: Callable[[str | None], object], own_checkpoint: Any) -> NoReturn:
    """Trains for one phase of the check, and ends the process."""
    session = Session.current()
    with reporting_errors():
        observer = _Observer(trainer, session, resumes_by_itself=isinstance(own_checkpoint, str | Path))
        checkpoint = Path(session.checkpoints, f"checkpoint-{observer.setup.run.split_after}")
        train(str(checkpoint) if session.phase == "resume" else None)
        observer.ended_early()


class _Observer(TrainerCallback):
    def __init__(self, trainer: Any, session: Session, resumes_by_itself: bool) -> None:
        os.environ[RECORDING_VARIABLE] = "1"
        self.trainer, self._session = trainer, session
        call_the_roll(session)
        self.setup = set_up(trainer, session.options, resumes_by_itself)
        self._run, self._rewards = self.setup.run, Rewards(trainer, tokenizer_of(trainer))
        self._engine = Engine(trainer) if trainer.args.use_vllm else None
        self._deepspeed: Any = None
        self._is_ready = self._checkpoint_due = self._has_saved = self._in_step = False
        self._generation: rollouts.RolloutTrace | None = None
        self._sampling = ExitStack()
        self._loss_inputs: dict[str, Any] | None = None
        self._scores: list[tuple[Any, ...]] = []
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:  # their weights take shape only in `train`
            wrap_methods(trainer.accelerator, {"prepare": self._prepare})
        else:
            self._begin()
        wrappers = {
            "_load_rng_state": self._load_rng_state,
            "training_step": self._training_step,
            "_generate_and_score_completions": self._generate_and_score,
            "_generate": self._generate,
            "_calculate_rewards": self._calculate_rewards,
            "compute_loss": self._compute_loss,
            "_compute_loss": self._inner_loss,
            "_get_per_token_logps_and_entropies": self._get_logprobs,
            "_get_per_token_logps": self._get_logprobs,
            "_maybe_log_save_evaluate": self._log_save_evaluate,
        }
        wrap_methods(trainer, wrappers)
        trainer.add_callback(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        update, events, scheduler = self.capture.updates_done + 1, self._run.events, self.trainer.lr_scheduler
        if events.skipped_steps and events.skipped_steps[0] == update:
            for _step in range(events.skipped_steps[1]):
                theirs(getattr(scheduler, "scheduler", scheduler).step)
        self.phase.end_update()
        control.should_evaluate |= update in events.evaluations
        # A job that saves by epoch does so after that epoch's evaluation, which draws random numbers.
        by_epoch = args.save_strategy == "epoch" and float(state.epoch).is_integer()
        self._checkpoint_due = self.phase.wants_save and not by_epoch

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpoint_due = self.phase.wants_save and not self._has_saved

    def ended_early(self) -> NoReturn:
        if self._session.phase == "resume":  # that is for the gates to judge
            self._ready()
            self._finish()
        done, updates = self.capture.updates_done, self.capture.declared.updates
        raise RecorderError(f"training stopped by itself after {done} of {updates} updates. See --updates.")

    def _prepare(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        prepared = method(*arguments, **keywords)
        if arguments and arguments[0] is self.trainer.model:
            if self.trainer.is_deepspeed_enabled:
                self._deepspeed = prepared[0]
                wrap_methods(self._deepspeed, {"step": self._deepspeed_step})
            self._begin()
        return prepared

    def _begin(self) -> None:
        """With the initial weights, before any checkpoint is loaded."""
        trainer, declared = self.trainer, self.setup.declared
        wrapped = {stock_name(name): name for name, _ in trainer.model.named_parameters()}
        undecayed = [wrapped.get(stock_name(name), name) for name in declared.optimizer.undecayed]
        self.phase = ScriptPhase(
            self._session,
            replace(declared, optimizer=replace(declared.optimizer, undecayed=undecayed)),
            trainer.model,
            self.setup.data,
            scorer=None if "reward-replay" in declared.absent else self._rewards,
            export=functools.partial(export, trainer) if can_export(trainer) else None,
            tokenizer=tokenizer_of(trainer),
            own_model="NEFTune adds noise by a hook" if trainer.args.neftune_noise_alpha else "",
        )
        self.capture = self.phase.capture

    def _ready(self) -> None:
        if not self._is_ready:
            self._is_ready, trainer, engine = True, self.trainer, self._deepspeed
            has_zero = engine is not None and engine.optimizer is not engine.basic_optimizer
            self.capture.ready(
                trainer.state.global_step,
                ZeroOptimizer(engine) if has_zero else trainer.optimizer,
                trainer.lr_scheduler,
                reference=trainer.ref_model,
                settings=live_settings(trainer, self._run, self.capture.declared),
                state=lambda: {} if self._loss_scale() is None else {"loss_scale": self._loss_scale()},
            )

    def _finish(self) -> NoReturn:
        if self._engine:
            self._engine.disconnect()
        self.phase.finish()

    def _loss_scale(self) -> float | None:
        if self._deepspeed is not None:
            return float(self._deepspeed.optimizer.loss_scale) if self._deepspeed.fp16_enabled() else None
        scaler = self.trainer.accelerator.scaler
        return float(scaler.get_scale()) if scaler is not None and scaler.is_enabled() else None

    def _load_rng_state(self, method: Any, *arguments: Any, **keywords: Any) -> None:
        """The last thing that a resume restores."""
        method(*arguments, **keywords)
        if self.trainer.lr_scheduler is not None:
            self._ready()

    def _training_step(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        self._ready()
        self._in_step = True
        loss = method(*arguments, **keywords)
        if self.trainer.accelerator.sync_gradients and self._deepspeed is None:
            self.capture.gradient(self._loss_scale())
        self._in_step = False
        return loss

    def _deepspeed_step(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        """It clips and steps inside `training_step`."""
        if self.trainer.accelerator.sync_gradients:
            self.capture.gradient(self._loss_scale())
        return method(*arguments, **keywords)

    def _log_save_evaluate(self, method: Any, *arguments: Any, **keywords: Any) -> None:
        if self.phase.is_complete:
            self._finish()
        self.trainer.control.should_save, stops = self._checkpoint_due, self.trainer.control.should_training_stop
        method(*arguments, **keywords)
        if self.capture.updates_done in self._run.events.evaluations:  # early stopping does not expect so early a one
            self.trainer.control.should_training_stop = stops
        self._has_saved |= self._checkpoint_due
        if self._checkpoint_due and self.phase.wants_checkpoint:
            self._finish()

    def _generate_and_score(self, method: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self._in_step or self._generation is not None:
            return method(inputs, *arguments, **keywords)
        generation = self._generation = rollouts.RolloutTrace([name_of(row.get("prompt")) for row in inputs])
        with self._sampling:
            self._watch_sampling()
            batch = method(inputs, *arguments, **keywords)
        self._generation, trainer = None, self.trainer
        rollouts.record(self.capture, generation, batch, self._rewards, trainer, functools.partial(encode, trainer))
        return batch

    def _watch_sampling(self) -> None:
        watch: Any = self._engine.watching() if self._engine else watch_generate(self.capture.model)
        self._seen: Any = self._sampling.enter_context(watch)

    def _generate(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        output = method(*arguments, **keywords)
        if self._generation is not None:
            self._generation.prompt_tokens = [[int(token) for token in tokens] for tokens in output[0]]
        return output

    def _calculate_rewards(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if (generation := self._generation) is None:
            return method(*arguments, **keywords)
        self._sampling.close()  # a judge may generate too
        learners = list(self.capture.source.weights())
        generation.generated = self._engine.generated(self._seen, learners) if self._engine else self._seen
        generation.before_scoring(*arguments, **keywords)
        if (environments := getattr(self.trainer, "environments", None)) and not generation.keep_environments(
            environments
        ):
            self.capture.start.add_absent("reward-replay", _UNCOPIED)
        rewards = method(*arguments, **keywords)
        is_due = self.capture.updates_done + 1 == self._run.events.flat_update and generation.scorings == 1
        generation.flattened = is_due and any(one.advantage for one in self.capture.ledger.samples.values())
        if generation.flattened:
            rewards = torch.zeros_like(rewards)
        generation.rewards = rewards.clone()
        self._watch_sampling()
        return rewards

    def _compute_loss(self, method: Any, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self._in_step:
            return method(model, inputs, *arguments, **keywords)
        self._loss_inputs, self._scores = inputs, []
        loss = method(model, inputs, *arguments, **keywords)
        batch, found = self._loss_inputs, self._scores
        self._loss_inputs, self._scores = None, []
        if not self.capture.ledger.last_rollout:
            raise RecorderError("the trainer got a batch by other means than `_generate_and_score_completions`.")
        is_whole = len(found) == 1 and found[0][0].shape == batch["completion_mask"].shape
        has_entropy_mask = self.capture.declared.objective.top_entropy_quantile < 1
        self.capture.micro_batch(rollouts.micro_batch(batch, *found[0][: 1 + has_entropy_mask] if is_whole else ()))
        return loss

    def _inner_loss(self, method: Any, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._loss_inputs is not None and len(inputs["completion_ids"]) == len(self._loss_inputs["completion_ids"]):
            self._loss_inputs = inputs  # as a subclass's compute_loss has left them
        return method(model, inputs, *arguments, **keywords)

    def _get_logprobs(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        output = method(*arguments, **keywords)
        scores = output if isinstance(output, tuple) else (output,)
        if self._loss_inputs is not None and torch.is_grad_enabled():
            self._scores.append(scores)
        elif self._generation is not None and is_rloo(self.trainer):
            self._generation.scored.append(scores[0])
        return output
