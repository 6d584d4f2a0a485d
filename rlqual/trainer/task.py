"""What a process needs besides the model: the packet, the tokenizer and the reward."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rlqual
from rlqual.evidence.records import Inputs
from rlqual.files import sha256_file
from rlqual.models.folders import weight_files_sha256
from rlqual.models.pretrained import load_tokenizer
from rlqual.packets import Packet, Row
from rlqual.recipe.schema import Arm
from rlqual.rewards import Completion, load_reward
from rlqual.trainer.prompts import encode_prompt, stop_token_ids
from rlqual.trainer.sampler import Generation, SamplerSettings


class Task:
    def __init__(
        self, arm: Arm, packet: Packet, model_folder: Path, encode: Callable[[Any, Row], list[int]] = encode_prompt
    ) -> None:
        self.arm = arm
        self.packet = packet
        self.model_folder = model_folder
        self.reward = load_reward(arm.reward, Path.cwd())
        self.tokenizer = load_tokenizer(model_folder)
        self.rows = {row.id: row for row in packet.train + packet.heldout}
        self.prompt_tokens = {row.id: encode(self.tokenizer, row) for row in self.rows.values()}
        self.stop_tokens = stop_token_ids(model_folder, self.tokenizer, arm.sampling.stop_tokens)
        self.pad_token: int = self.tokenizer.pad_token_id or 0

    def inputs(self) -> Inputs:
        hashes = {
            "packet": self.packet.sha256,
            "weight_files": weight_files_sha256(self.model_folder),
            "source": source_sha256(),
            "reward": self.reward.sha256,
        }
        return Inputs(hashes, self.prompt_tokens)

    def completion(self, prompt_id: str, generation: Generation) -> Completion:
        row = self.rows[prompt_id]
        text = self.tokenizer.decode(generation.tokens, skip_special_tokens=True)
        return Completion(row.prompt, text, generation.tokens, row.fields, truncated=generation.finish == "length")


def sampler_settings(task: Task) -> SamplerSettings:
    sampling = task.arm.sampling
    return SamplerSettings(
        max_new_tokens=sampling.max_new_tokens,
        stop_tokens=task.stop_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        candidates=None if task.arm.objective.score_centering is None else sampling.candidates,
        dtype=task.arm.model.dtype,
    )


def score(task: Task, completions: list[Completion]) -> list[float | None]:
    """Rewards before shaping."""
    return task.reward.score(completions, task.arm.scoring.timeout_seconds)


def source_sha256() -> str:
    """Of every module of rlqual, named by its import path, so that a checkout and an installed wheel agree."""
    root = Path(rlqual.__file__).parent
    found = (Path(folder, name) for folder, _, names in os.walk(root, followlinks=True) for name in names)
    modules = {path.relative_to(root).as_posix(): path for path in found if path.suffix == ".py" and path.is_file()}
    listing = "".join(f"{sha256_file(modules[name])}  rlqual/{name}\n" for name in sorted(modules))
    return hashlib.sha256(listing.encode()).hexdigest()
