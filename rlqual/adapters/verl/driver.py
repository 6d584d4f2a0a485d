"""Steers one phase from the Ray actor in which verl's training loop runs."""

import os
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import ray
import torch
import transfer_queue
from omegaconf import OmegaConf, open_dict
from torch.utils.data import DataLoader, Subset

from rlqual.adapters.causes import reporting_errors, wrap_methods
from rlqual.adapters.verl import learner, taps
from rlqual.adapters.verl.declaration import Rows, declare, flat_config, sha256_of, with_notes
from rlqual.adapters.verl.limits import has_unmerged_adapter, why_unread
from rlqual.adapters.verl.outside import Outside
from rlqual.adapters.verl.rewards import Rewards
from rlqual.adapters.verl.rollouts import FIELDS, Assembler, Prompt
from rlqual.adapters.vllm.weights import Piece, read_pieces
from rlqual.capture import RECORDING_VARIABLE
from rlqual.capture.prompts import HELDOUT_PROMPTS, name_of, overlap
from rlqual.capture.script_phase import Data
from rlqual.capture.session import Session
from rlqual.errors import RecorderError, theirs
from rlqual.evidence.declaration import SAVE
from rlqual.guard import tracer

_SPARE_ROWS = 256
_ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
_SINGLE_TURN = "single_turn_agent"
_OWN_CHECKPOINT = "The real job would resume from a checkpoint in its folder; the check starts from the model itself."
_NO_WARMUP = "The actor is trained from the first step, without trainer.critic_warmup."


class Driver:
    def __init__(self, config: Any) -> None:
        """Before the trainer is built, which already reads where to write."""
        os.environ[RECORDING_VARIABLE] = "1"
        with reporting_errors():
            self.session, self._config = Session.current(), config
            self._shown = flat_config(OmegaConf.to_container(config, resolve=True))
            self._prompts: list[Prompt] = []
            self._pieces: list[Piece] = []
            self._outside = Outside(self.session) if why_unread(config) else None
            self._notes = self._contain()

    def steer(self, trainer: Any) -> None:
        self._trainer = trainer
        wrappers = {
            "init": self._reported,
            "fit": self._fit,
            "step": self._step,
            "on_sample_end": self._on_sample_end,
            "_load_checkpoint": self._load_checkpoint,
            "_submit_batch_to_rollout": self._submit,
            "_compute_advantage": self._compute_advantage,
        }
        with reporting_errors():
            if missing := [name for name in wrappers if not hasattr(trainer, name)]:
                raise RecorderError(f"this is an untested version of verl, whose trainer has no `{missing[0]}`.")
        wrap_methods(trainer, wrappers)

    def _contain(self) -> list[str]:
        """Keeps the job away from the user's folders and trackers. Returns notes on what that changes."""
        config, session = self._config, self.session
        if (mode := config.trainer.v1.trainer_mode) != "sync":
            raise RecorderError(f"the check follows verl's `sync` trainer, and this job has `{mode}`.")
        if config.skip.rollout_tq.enable:
            raise RecorderError("skip.rollout_tq replaces sampling by stored rollouts. Turn it off for the check.")
        own = Path(config.trainer.default_local_dir).absolute()
        tracer.note("output", str(own))
        has_checkpoint = (own / "latest_checkpointed_iteration.txt").exists() and config.trainer.resume_mode == "auto"
        notes = [_OWN_CHECKPOINT] * (has_checkpoint or config.trainer.resume_mode == "resume_path")
        notes += [_NO_WARMUP] * (config.trainer.critic_warmup > 1)
        given = config.data.train_files, config.data.val_files, config.reward.custom_reward_function.path
        for path in chain(*([one] if isinstance(one, str) else one or [] for one in given)):
            if Path(path).expanduser().exists():
                tracer.note("named", str(Path(path).expanduser().absolute()))
        with open_dict(config):
            config.trainer.update(
                default_local_dir=f"{session.scratch}/output" if session.phase == "continuous" else session.checkpoints,
                resume_mode="auto" if session.phase == "resume" else "disable",
                logger=["console"],
                save_freq=-1,
                critic_warmup=0,
                log_val_generations=0,
                del_local_ckpt_after_load=False,
                **dict.fromkeys(
                    ("default_hdfs_dir", "rollout_data_dir", "validation_data_dir", "checkpoint_callback_class")
                ),
            )
            config.actor_rollout_ref.rollout.trace.backend = config.global_profiler.steps = None
            config.actor_rollout_ref.rollout.prometheus.enable = False
            config.actor_rollout_ref.actor.checkpoint.async_save = False
        return notes

    def _tell(self, method: str, *arguments: Any) -> None:
        if self._outside:
            getattr(self._outside, method)(*arguments)
        else:
            workers = self._trainer.actor_rollout_wg.workers
            theirs(ray.get, [worker.__ray_call__.remote(learner.call, method, *arguments) for worker in workers])

    def _reported(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        with reporting_errors():
            return method(*arguments, **keywords)

    def _load_checkpoint(self, method: Any) -> None:
        """By now the workers hold the initial weights."""
        trainer, options = self._trainer, self.session.options
        rows, validation = (self._rows(dataset) for dataset in (trainer.train_dataset, trainer.val_dataset))
        declared = with_notes(declare(trainer, self._shown, rows, options), *self._notes)
        shared = overlap(validation.names, rows.names)
        self._declared = declared = replace(declared, data=replace(declared.data, evaluation_overlap=shared))
        few = Subset(trainer.val_dataset, range(min(HELDOUT_PROMPTS, len(trainer.val_dataset))))
        trainer.val_dataloader = DataLoader(few, HELDOUT_PROMPTS, collate_fn=trainer.val_dataloader.collate_fn)

        asked = [row["prompt"] for row in options.heldout]
        asked = [[{"role": "user", "content": own}] if isinstance(own, str) else own for own in asked]
        trained = set(rows.names)
        unseen = asked or [
            own for own, name in zip(validation.prompts, validation.names, strict=True) if name not in trained
        ]
        heldout, spare = ([self._encode(one) for one in islice(own, _SPARE_ROWS)] for own in (unseen, rows.prompts))
        function = self._config.reward.custom_reward_function
        workers = list(trainer.reward_loop_manager.reward_loop_worker_handles or [])
        rewards = Rewards(function.name if function.path else "reward", workers, trainer.tokenizer)
        metric = (self._config.algorithm.get("filter_groups") or {}).get("metric", "")
        self._assembler = Assembler(declared, trainer.tokenizer, self._encode, metric)
        tracer.note_imports()
        self._tell(
            "begin", declared, Data(sha256_of(rows.names), list, heldout, spare), rewards, sha256_of(self._shown)
        )
        method()
        self._tell("ready", trainer.global_steps * declared.data.updates_per_rollout)

    def _rows(self, dataset: Any) -> Rows:
        is_stock = type(dataset).__module__.startswith("verl.") and hasattr(dataset, "dataframe")
        if is_stock and {dataset.image_key, dataset.video_key} & set(dataset.dataframe.column_names):
            raise RecorderError("the check cannot replay prompts with images. Check the job on rows of text.")
        if is_stock:
            prompts = list(dataset.dataframe[dataset.prompt_key])
        else:
            prompts = [theirs(dataset.__getitem__, row)["raw_prompt"] for row in range(len(dataset))]
        return Rows(prompts, list(map(name_of, prompts)))

    def _encode(self, messages: Any) -> list[int]:
        tokenizer, keywords = self._trainer.tokenizer, dict(self._config.data.apply_chat_template_kwargs or {})
        keywords.setdefault("chat_template", self._config.actor_rollout_ref.model.get("custom_chat_template"))
        text = theirs(
            tokenizer.apply_chat_template, list(messages), tokenize=False, add_generation_prompt=True, **keywords
        )
        tokens = list(tokenizer(text, add_special_tokens=False)["input_ids"])
        return tokens[-self._config.data.max_prompt_length :] if self._config.data.truncation == "left" else tokens

    def _fit(self, method: Any, *arguments: Any) -> None:
        with reporting_errors():
            method(*arguments)
            if self.session.phase == "resume":  # that is for the gates to judge
                self._tell("finish")
            raise RecorderError(f"training stopped by itself at step {self._trainer.global_steps}. See --updates.")

    def _step(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        """The engines are asleep afterwards, which leaves the devices to the workers."""
        batch, declared, phase = method(*arguments, **keywords), self._declared, self.session.phase
        done = self._trainer.global_steps * declared.data.updates_per_rollout
        is_split = phase == "split" and done == declared.split_after
        if is_split or (phase == "continuous" and done in declared.events.get(SAVE, [])):
            theirs(self._trainer._save_checkpoint)
        if is_split or done >= declared.updates:
            self._tell("finish")
        return batch

    def _submit(self, method: Any, batch: Any) -> Any:
        agents = batch.get("agent_name", None)
        agents = (
            [self._config.actor_rollout_ref.rollout.agent.default_agent_loop] * len(batch) if agents is None else agents
        )
        for uid, messages, agent in zip(batch["uid"], batch["raw_prompt"], agents, strict=True):
            self._prompts.append(Prompt(uid, messages, getattr(agent, "data", agent) == _SINGLE_TURN))
        return method(batch)

    def _on_sample_end(self, method: Any) -> None:
        """Before the engines go to sleep."""
        if has_unmerged_adapter(self._config):
            self._pieces = []
        elif self._config.actor_rollout_ref.rollout.name in _ENGINES:
            self._pieces = list(taps.engine_pieces())
        else:
            servers = self._trainer.llm_server_manager.server_handles
            self._pieces = list(chain(*theirs(ray.get, [own.__ray_call__.remote(_held_models) for own in servers])))
        method()

    def _compute_advantage(self, method: Any, *arguments: Any, **keywords: Any) -> Any:
        batch, index = method(*arguments, **keywords), self._trainer.global_steps
        data = transfer_queue.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=FIELDS)
        columns = {name: [_as_array(row) for row in data[name].unbind()] for name in set(FIELDS) & set(data.keys())}
        rows = {key: {name: column[at] for name, column in columns.items()} for at, key in enumerate(batch.keys)}
        step, self._prompts = self._assembler.step(index, self._prompts, rows), []
        engine = self._config.actor_rollout_ref.rollout.name
        self._tell("rollout", index, step, self._pieces, _ENGINES.get(engine, f"the `{engine}` rollout"))
        return batch


def _held_models(server: Any) -> list[Piece]:
    """Of a rollout backend that keeps its model in its Ray actor."""
    models = [own for own in vars(server).values() if isinstance(own, torch.nn.Module)]
    return read_pieces(models[0]) if len(models) == 1 else []


def _as_array(row: torch.Tensor) -> Any:
    return (row.float() if row.is_floating_point() else row).numpy()
