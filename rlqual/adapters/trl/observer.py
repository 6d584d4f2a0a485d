"""Wraps a GRPOTrainer's methods on the instance, where a subclass's overrides are seen too, and steers its phase."""

import copy
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from rlqual.adapters.causes import explain
from rlqual.adapters.trl import rollouts
from rlqual.adapters.trl.declaration import declare, live_settings, tokenizer_of
from rlqual.adapters.trl.limits import is_single_turn, require_observable
from rlqual.adapters.trl.rollouts import Rewards
from rlqual.adapters.trl.short_run import ShortRun, encode, evaluation_prompts, in_style_of, plan, read_rows, shortened
from rlqual.capture.generate_tap import Generated, watch_generate
from rlqual.capture.prompts import name_of, overlap
from rlqual.capture.script_phase import Data, ScriptPhase
from rlqual.capture.session import Session, give_up
from rlqual.errors import RecorderError, theirs
from rlqual.models.forward import unwrapped

_OWN_CHECKPOINT = "The script resumes from a checkpoint of its own; the check starts from the model as it is loaded."


def observe(trainer: Any, train: Callable[[str | None], object], own_checkpoint: Any) -> NoReturn:
    """Trains for one phase of the check, and ends the process."""
    session = Session.current()
    try:
        observer = _Observer(trainer, session, resumes_by_itself=isinstance(own_checkpoint, str | Path))
        checkpoint = Path(session.checkpoints, f"checkpoint-{observer.capture.declared.split_after}")
        train(str(checkpoint) if session.phase == "resume" else None)
        observer.ended_early()
    except RecorderError as error:
        give_up(str(error))
    except Exception as error:  # not raised further, as the script's own handlers may save or upload
        sys.excepthook(type(error), error, error.__traceback__)
        give_up(*explain(error))


class _Observer(TrainerCallback):
    def __init__(self, trainer: Any, session: Session, resumes_by_itself: bool) -> None:
        self.trainer = trainer
        self._rewards = Rewards(trainer, tokenizer_of(trainer))
        self.phase, self._run = _begin(trainer, session, self._rewards, resumes_by_itself)
        self.capture = self.phase.capture
        self._is_ready = self._checkpoint_due = self._has_saved = self._in_step = False
        self._generation: rollouts.RolloutTrace | None = None
        self._loss_inputs: dict[str, Any] | None = None
        self._logprobs: list[Tensor] = []
        wrappers = {
            "_load_rng_state": self._load_rng_state,
            "training_step": self._training_step,
            "_generate_and_score_completions": self._generate_and_score,
            "_generate": self._generate,
            "_calculate_rewards": self._calculate_rewards,
            "compute_loss": self._compute_loss,
            "_compute_loss": self._inner_loss,
            "_get_per_token_logps_and_entropies": self._get_logprobs,
            "_maybe_log_save_evaluate": self._log_save_evaluate,
        }
        for name, wrapper in wrappers.items():
            if (method := getattr(trainer, name, None)) is not None:
                observed = functools.partial(wrapper, functools.partial(theirs, method))
                setattr(trainer, name, functools.wraps(method)(observed))
        trainer.add_callback(self)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        update, events = self.capture.updates_done + 1, self._run.events
        if events.skipped_steps and events.skipped_steps[0] == update:
            for _step in range(events.skipped_steps[1]):
                theirs(self.trainer.lr_scheduler.step)
        self.phase.end_update()
        control.should_evaluate |= update in events.evaluations
        # A job that saves by epoch does so after that epoch's evaluation, which draws random numbers.
        by_epoch = args.save_strategy == "epoch" and float(state.epoch).is_integer()
        self._checkpoint_due = self.phase.wants_save and not by_epoch

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpoint_due = self.phase.wants_save and not self._has_saved

    def ended_early(self) -> NoReturn:
        if self.phase.session.phase == "resume":  # that is for the gates to judge
            self._ready()
            self.phase.finish()
        done, updates = self.capture.updates_done, self.capture.declared.updates
        raise RecorderError(f"training stopped by itself after {done} of {updates} updates. See --updates.")

    def _ready(self) -> None:
        if not self._is_ready:
            self._is_ready, trainer = True, self.trainer
            self.capture.ready(
                trainer.state.global_step,
                trainer.optimizer,
                trainer.lr_scheduler,
                reference=trainer.ref_model,
                settings=live_settings(trainer, self._run),
            )

    def _load_rng_state(self, method: Any, *arguments: Any, **keywords: Any) -> None:
        """The last thing that a resume restores."""
        method(*arguments, **keywords)
        if self.trainer.lr_scheduler is not None:
            self._ready()

    def _training_step(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        self._ready()
        self._in_step = True
        loss = method(*arguments, **keywords)
        if self.trainer.accelerator.sync_gradients:
            self.capture.gradient()
        self._in_step = False
        return loss

    def _log_save_evaluate(self, method: Any, *arguments: Any, **keywords: Any) -> None:
        if self.phase.is_complete:
            self.phase.finish()
        self.trainer.control.should_save, stops = self._checkpoint_due, self.trainer.control.should_training_stop
        method(*arguments, **keywords)
        if self.capture.updates_done in self._run.events.evaluations:  # early stopping does not expect so early a one
            self.trainer.control.should_training_stop = stops
        self._has_saved |= self._checkpoint_due
        if self._checkpoint_due and self.phase.wants_checkpoint:
            self.phase.finish()

    def _generate_and_score(self, method: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self._in_step or self._generation is not None:
            return method(inputs, *arguments, **keywords)
        generation = self._generation = rollouts.RolloutTrace([name_of(row.get("prompt")) for row in inputs])
        batch = method(inputs, *arguments, **keywords)
        self._generation = None
        rollouts.record(self.capture, generation, batch, self._rewards, self.trainer.args)
        return batch

    def _generate(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._generation is None:
            return method(*arguments, **keywords)
        with watch_generate(self.capture.model) as generated:
            output = method(*arguments, **keywords)
        self._generation.generated = generated if is_single_turn(self.trainer) else Generated(generated.report)
        self._generation.prompt_tokens = [[int(token) for token in tokens] for tokens in output[0]]
        return output

    def _calculate_rewards(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._generation is None:
            return method(*arguments, **keywords)
        self._generation.before_scoring(*arguments, **keywords)
        rewards = method(*arguments, **keywords)
        is_due = self.capture.updates_done + 1 == self._run.events.flat_update and self._generation.scorings == 1
        self._generation.flattened = is_due and any(one.advantage for one in self.capture.ledger.samples.values())
        if self._generation.flattened:
            rewards = torch.zeros_like(rewards)
        self._generation.rewards = rewards.clone()
        return rewards

    def _compute_loss(self, method: Any, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if not self._in_step:
            return method(model, inputs, *arguments, **keywords)
        self._loss_inputs, self._logprobs = inputs, []
        loss = method(model, inputs, *arguments, **keywords)
        batch, found = self._loss_inputs, self._logprobs
        self._loss_inputs, self._logprobs = None, []
        if not self.capture.ledger.last_rollout:
            raise RecorderError("the trainer got a batch by other means than `_generate_and_score_completions`.")
        is_whole = len(found) == 1 and found[0].shape == batch["completion_mask"].shape
        self.capture.micro_batch(rollouts.micro_batch(batch, found[0] if is_whole else None))
        return loss

    def _inner_loss(self, method: Any, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if self._loss_inputs is not None and len(inputs["completion_ids"]) == len(self._loss_inputs["completion_ids"]):
            self._loss_inputs = inputs  # as a subclass's compute_loss has left them
        return method(model, inputs, *arguments, **keywords)

    def _get_logprobs(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        output = method(*arguments, **keywords)
        if self._loss_inputs is not None and torch.is_grad_enabled():
            self._logprobs.append(output[0])
        return output


def _begin(trainer: Any, session: Session, rewards: Rewards, resumes_by_itself: bool) -> tuple[ScriptPhase, ShortRun]:
    """Sets the trainer up for its short run, and begins the phase's record."""
    require_observable(trainer)
    config, found = trainer.args, read_rows(trainer.train_dataset)
    run = plan(config, found, session.options, trainer.lr_scheduler is not None)
    names = [found.names[row] for row in run.cut] if found.names and run.cut else found.names
    declared = declare(trainer, run, names if is_single_turn(trainer) else None)
    if found.names and trainer.eval_dataset is not None:
        shared = overlap(map(name_of, evaluation_prompts(trainer.eval_dataset)), found.names)
        declared = replace(declared, data=replace(declared.data, evaluation_overlap=shared))
    if resumes_by_itself:
        declared.notes.append(_OWN_CHECKPOINT)

    heldout: Any = [in_style_of(found.prompts[0], row["prompt"]) for row in session.options.heldout] or None
    if heldout is None and trainer.eval_dataset is not None:
        heldout = evaluation_prompts(trainer.eval_dataset)
    template = {"chat_template": getattr(trainer, "chat_template", None), **(config.chat_template_kwargs or {})}
    tokens_of = functools.partial(encode, tokenizer_of(trainer), template)
    data = Data(found.sha256, tokens_of, heldout, found.prompts, encodes_samples=is_single_turn(trainer))

    if run.cut:
        trainer.train_dataset = trainer.train_dataset.select(run.cut, keep_in_memory=True)
        config.max_steps = run.job.updates  # the schedule keeps the length that the whole data set gives it
    if run.events.sync_steps:
        config.ref_model_sync_steps = run.events.sync_steps
    if config.save_strategy == "best":  # which would overrule the checkpoint that the split asks for
        config.save_strategy = type(config.save_strategy)("no")
    config.load_best_model_at_end = False
    trainer.eval_dataset = shortened(trainer.eval_dataset)

    phase = ScriptPhase(
        session,
        declared,
        trainer.model,
        data,
        scorer=None if "reward-replay" in declared.absent else rewards,
        export=functools.partial(_export, trainer) if _can_export(trainer.model) else None,
        tokenizer=tokenizer_of(trainer),
        own_model="NEFTune adds noise by a hook" if config.neftune_noise_alpha else "",
    )
    return phase, run


def _can_export(model: Any) -> bool:
    """Not where loading needs more than the saved folder and the unchanged base weights."""
    if getattr(unwrapped(model), "hf_quantizer", None) is not None:
        return False
    adapters = getattr(model, "peft_config", {}).values()
    plain = all(a.peft_type == "LORA" and a.init_lora_weights in (True, False, "gaussian") for a in adapters)
    return plain and (not adapters or hasattr(model, "get_base_model"))


def _export(trainer: Any, folder: Path) -> nn.Module | None:
    """Saves the model as for use, and loads it again. Every process calls it; the first gets the model."""
    theirs(trainer.save_model, str(folder))
    if not trainer.is_world_process_zero():
        return None
    base = unwrapped(trainer.model)
    if (folder / "adapter_config.json").exists():
        from peft import PeftModel

        frozen = {id(weight): weight for weight in trainer.model.parameters() if not weight.requires_grad}
        bare = _without_adapters(copy.deepcopy(trainer.model.base_model, frozen))  # it shares the base's weights
        return PeftModel.from_pretrained(bare, str(folder), torch_device="cpu")
    options = {"dtype": base.dtype, "attn_implementation": base.config._attn_implementation}
    model: nn.Module = type(base).from_pretrained(str(folder), use_kernels=base.use_kernels, **options).to(base.device)
    return model


def _without_adapters(adapted: Any) -> Any:
    """PEFT's own `unload` would keep the trained copy of a module that the adapter saves whole."""
    for module in list(adapted.modules()):
        for patch in ("forward", "_original_forward"):  # TRL's and accelerate's still call the live model
            vars(module).pop(patch, None)
        for name, child in module.named_children():
            if hasattr(child, "modules_to_save"):
                setattr(module, name, getattr(child, "original_module", child))
    return adapted.unload()
