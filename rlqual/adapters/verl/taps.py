"""What verl's agent loops, reward workers and engines leave for the driver, in the phase's scratch folder."""

import contextvars
import functools
import os
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlqual.capture import SESSION_VARIABLE
from rlqual.guard import tracer

AGAIN = "rlqual_again"  # in the `meta_info` of what is being scored a second time


@dataclass
class Call:
    """One request to the engine, and its answer."""

    prompt: list[int]
    parameters: dict[str, Any]
    tokens: list[int]
    logprobs: list[float]


@dataclass
class Episode:
    """One sample's way through its agent loop."""

    calls: list[Call] = field(default_factory=list)
    outputs: list[tuple[list[int], list[int], list[int]]] = field(default_factory=list)  # prompt, response, mask
    reward: float | None = None
    extras: dict[str, Any] = field(default_factory=dict)  # what the reward returned beside its score
    error: str = ""


_episode: contextvars.ContextVar[Episode | None] = contextvars.ContextVar("episode", default=None)


def mailbox() -> Path:
    return Path(os.environ[SESSION_VARIABLE]).with_name("verl")


def leave(name: str, value: Any) -> None:
    mailbox().mkdir(exist_ok=True)
    (mailbox() / name).write_bytes(pickle.dumps(value))


def has(name: str) -> bool:
    return (mailbox() / name).exists()


def collect(name: str) -> Any:
    return pickle.loads((mailbox() / name).read_bytes()) if has(name) else None


def engine_pieces() -> Iterator[Any]:
    for path in sorted(mailbox().glob("engine-*")):
        yield from collect(path.name)


def tap_agent_loops(module: Any) -> None:
    worker = module.AgentLoopWorker
    run, score = worker._run_agent_loop, worker._compute_score

    @functools.wraps(run)
    async def watched_run(self: Any, sampling_params: Any, trajectory: Any, **keywords: Any) -> Any:
        if trajectory["validate"] or "uid" not in keywords:
            return await run(self, sampling_params, trajectory, **keywords)
        _episode.set(episode := Episode())  # each sample runs as a task of its own
        try:
            return await run(self, sampling_params, trajectory, **keywords)
        except Exception as error:
            cause = getattr(error, "cause", error)  # of another actor's error
            episode.error = f"{type(cause).__name__}: {cause}"
            raise
        finally:  # verl calls a prompt done only once all its samples have returned
            leave(f"episode-{keywords['uid']}_{keywords['session_id']}", episode)
            tracer.note_imports()

    @functools.wraps(score)
    async def watched_score(self: Any, outputs: Any, *arguments: Any, **keywords: Any) -> None:
        if episode := _episode.get():
            episode.outputs = [
                (list(one.prompt_ids), list(one.response_ids), list(one.response_mask)) for one in outputs
            ]
        await score(self, outputs, *arguments, **keywords)
        if episode:
            episode.reward = outputs[-1].reward_score
            episode.extras = dict(outputs[-1].extra_fields.get("reward_extra_info") or {})

    worker._run_agent_loop, worker._compute_score = watched_run, watched_score


def tap_client(module: Any) -> None:
    generate = module.LLMServerClient.generate

    @functools.wraps(generate)
    async def watched(self: Any, *arguments: Any, prompt_ids: Any, sampling_params: Any, **keywords: Any) -> Any:
        episode, prompt = _episode.get(), list(prompt_ids)
        asked = {**sampling_params, "logprobs": True} if episode else sampling_params  # which changes no draw
        output = await generate(self, *arguments, prompt_ids=prompt_ids, sampling_params=asked, **keywords)
        if episode:
            episode.calls.append(
                Call(prompt, dict(sampling_params), list(output.token_ids), list(output.log_probs or []))
            )
            output.log_probs = output.log_probs if sampling_params.get("logprobs") else None
        return output

    module.LLMServerClient.generate = watched


def tap_rewards(module: Any) -> None:
    compute = module.RewardLoopWorker.compute_score

    @functools.wraps(compute)
    async def watched(self: Any, data: Any) -> Any:
        row = data.non_tensor_batch
        if "session_id" in row and not data.meta_info.get(AGAIN):
            leave(f"scored-{row['uid'][0]}_{row['session_id'][0]}", data)
        result = await compute(self, data)
        tracer.note_imports()  # the receipt pins the reward's packages, which only this process loads
        return result

    module.RewardLoopWorker.compute_score = watched


def tap_vllm(module: Any) -> None:
    """verl's server drops what a call to its workers returns, so each writes down what it holds after a sync."""
    extension = module.vLLMColocateWorkerExtension
    for name in {"update_weights_from_ipc", "update_verl_delta_weights"} & set(vars(extension)):
        setattr(extension, name, _followed_by(getattr(extension, name), lambda self: _show(self.model_runner.model)))


def tap_sglang(module: Any) -> None:
    """A sync comes in many buckets, so the weights are read at the first forward pass after it."""
    runner, changed = module.ModelRunner, set[int]()
    for name in (name for name in list(vars(runner)) if name.startswith("update_weights_from")):
        setattr(runner, name, _followed_by(getattr(runner, name), lambda self: changed.add(id(self))))

    def show_if_changed(self: Any) -> None:
        if id(self) in changed and not getattr(self, "is_draft_worker", False):
            changed.remove(id(self))
            _show(self.model)

    runner.forward = _followed_by(runner.forward, show_if_changed)


def _followed_by(method: Any, then: Any) -> Any:
    @functools.wraps(method)
    def followed(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        then(self)
        return result

    return followed


def _show(model: Any) -> None:
    from rlqual.adapters.vllm.weights import read_pieces

    leave(f"engine-{os.uname().nodename}-{os.getpid()}", read_pieces(model))
