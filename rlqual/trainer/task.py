"""What a process needs besides the model: the packet, its prompts and their order, the stop tokens, and the reward."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from rlqual.capture.rewards import Candidate, Scorer, Scores
from rlqual.errors import InputError
from rlqual.evidence.records import Inputs
from rlqual.evidence.trajectories import Trajectory
from rlqual.files import source_sha256
from rlqual.models.folders import weight_files_sha256
from rlqual.models.pretrained import load_config, load_tokenizer, quietly
from rlqual.packets import Packet, Row
from rlqual.recipe.schema import Arm
from rlqual.rewards import Completion, load_reward
from rlqual.rewards.shaping import Shaping
from rlqual.text import suggest
from rlqual.trainer.sampler import SamplerSettings


def encode_prompt(tokenizer: Any, row: Row) -> list[int]:
    """Text is one user message, unless the model has no chat template or the text is in that template already."""
    prompt = row.prompt
    if isinstance(prompt, str):
        if not tokenizer.chat_template or any(token in prompt for token in tokenizer.all_special_tokens):
            has_bos = bool(tokenizer.bos_token) and prompt.startswith(tokenizer.bos_token)
            return list(tokenizer(prompt, add_special_tokens=not has_bos, verbose=False).input_ids)
        prompt = [{"role": "user", "content": prompt}]
    if not tokenizer.chat_template:
        raise InputError(
            "packet: its prompts are chat messages, and the model has no chat template. "
            "Use a chat model, or freeze a packet of plain text."
        )
    try:
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise InputError(f"packet: the model's chat template refuses prompt {row.id}: {error}") from error
    return list(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)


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

    def completion(self, prompt_id: str, sample: Trajectory) -> Completion:
        row = self.rows[prompt_id]
        tokens = sample.completion.tolist()
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return Completion(row.prompt, text, tokens, row.fields, truncated=sample.finish == "length")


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


def stop_token_ids(folder: Path, tokenizer: Any, extra: Sequence[str | int]) -> tuple[int, ...]:
    """The model's own end tokens, wherever it names them, and the recipe's."""
    config = load_config(folder).get_text_config()
    named = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None), _generation_end(folder)]
    own = {token for value in named for token in (value if isinstance(value, list) else [value]) if token is not None}
    own |= _turn_end(tokenizer, own)
    return tuple(sorted(own | {_stop_token_id(token, tokenizer, config.vocab_size) for token in extra}))


def _turn_end(tokenizer: Any, named: set[int]) -> set[int]:
    """The special token with which the chat template ends a reply, if it uses none of the `named` ones.

    Some chat models, such as early revisions of Ouro Thinking, name only their base model's end of text.
    """
    reply = "The reply ends here"
    try:
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
        _, found, ending = tokenizer.apply_chat_template(chat, tokenize=False).rpartition(reply)
        special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    except Exception:  # there is no template, or it raises, which may be anything
        return set()
    closing = [token for token in tokenizer(ending, add_special_tokens=False).input_ids if token in special]
    return set(closing[:1]) if found and named.isdisjoint(closing) else set()


def _generation_end(folder: Path) -> Any:
    if not (folder / "generation_config.json").is_file():
        return None
    try:
        with quietly():
            return GenerationConfig.from_pretrained(folder).eos_token_id
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{folder / 'generation_config.json'}: cannot be read ({error}). Correct it.") from error


def _stop_token_id(token: str | int, tokenizer: Any, vocabulary: int) -> int:
    if isinstance(token, int):
        if not 0 <= token < vocabulary:
            raise InputError(f"sampling.stop_tokens: the model's ids go from 0 to {vocabulary - 1}, so not to {token}.")
        return token
    ids = tokenizer(token, add_special_tokens=False).input_ids
    if len(ids) == 1 and tokenizer.decode(ids).strip() == token.strip():
        return int(ids[0])
    if (known := tokenizer.get_vocab().get(token)) is not None:
        return int(known)
    raise InputError(
        f"sampling.stop_tokens: {token!r} is not one token of this model. Name a single token, or give its id."
        + suggest(token, tokenizer.get_added_vocab())
    )


class DataOrder:
    """Epoch after epoch of the training prompts. The cursor is its whole state."""

    def __init__(self, prompt_ids: Sequence[str], shuffle: bool, seed: int) -> None:
        self.prompt_ids = tuple(prompt_ids)
        self.shuffle = shuffle
        self.seed = seed
        self.cursor = 0  # prompts drawn, over all epochs

    def take(self, count: int) -> list[tuple[str, int]]:
        """The next prompt ids, each with its epoch."""
        size = len(self.prompt_ids)
        taken = []
        for drawn in range(self.cursor, self.cursor + count):
            epoch, place = divmod(drawn, size)
            if self.shuffle:
                place = _shuffled(size, self.seed, epoch)[place]
            taken.append((self.prompt_ids[place], epoch))
        self.cursor += count
        return taken


@functools.lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order {seed} {epoch}").sample(range(size), size)


class RecipeScorer(Scorer):
    """A recipe's reward, for the capture to call again."""

    def __init__(self, task: Task, shaping: Shaping, timeout: float) -> None:
        self._task, self._shaping, self._timeout, self.tokenizer = task, shaping, timeout, task.tokenizer
        self.functions: Mapping[str, Any] = {task.reward.spec.rpartition(":")[2]: task.reward.function}

    def row(self, rollout: int, sample: Trajectory) -> Any:
        row = self._task.rows[sample.prompt_id]
        return {**row.fields, "prompt": row.prompt}

    def score(self, name: str, candidates: Sequence[Candidate]) -> Scores:
        return self._task.reward.score(list(map(self._completion, candidates)), self._timeout)

    def combine(self, candidate: Candidate, scores: Scores) -> tuple[float | None, float | None]:
        return scores[0], self._shaping.apply(scores[0], self._completion(candidate))

    def _completion(self, one: Candidate) -> Completion:
        row = self._task.rows[one.sample.prompt_id]
        text = self.tokenizer.decode(one.tokens, skip_special_tokens=True) if one.text is None else one.text
        return Completion(row.prompt, text, one.tokens, {**row.fields, **one.changes}, one.truncated)
