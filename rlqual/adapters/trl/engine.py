"""Watches the vLLM that a trainer samples with: in its own process, or behind the client that rank 0 has."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from unittest import mock

from rlqual.adapters.vllm import WeightReader
from rlqual.adapters.vllm.sampling import draw, draws_of, sampling_settings
from rlqual.adapters.vllm.weights import Piece, read_pieces, report_of
from rlqual.capture.generate_tap import Generated
from rlqual.errors import theirs
from rlqual.evidence.trajectories import Trajectory
from rlqual.tensors.ranks import from_every_rank, rank_and_world_size

_ANSWER_SECONDS = 600


@dataclass
class Calls:
    """What one rank saw of one generation."""

    drawn: list[Trajectory] = field(default_factory=list)
    settings: list[dict[str, Any]] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)  # of the weights, at the first call


class Engine:
    def __init__(self, trainer: Any) -> None:
        holder = getattr(trainer, "vllm_generation", trainer)
        self._llm: Any = getattr(holder, "llm", None)
        self._client: Any = getattr(holder, "vllm_client", None)
        self._config = trainer.args

    def limit_and_mode(self) -> tuple[int | None, bool]:
        """Its longest context, and whether its log-probabilities are from before the temperature. All ranks ask."""
        config: dict[str, Any] = {}
        if self._llm is not None:
            config = vars(self._llm.llm_engine.model_config)
        elif hasattr(self._client, "get_server_info"):
            config = theirs(self._client.get_server_info)["model_config"]
        return from_every_rank((config.get("max_model_len"), config.get("logprobs_mode") == "raw_logprobs"))[0]

    @contextmanager
    def watching(self) -> Iterator[Calls]:
        calls, owner = Calls(), self._llm or self._client
        if owner is None:
            yield calls
            return
        watcher = functools.partial(self._colocated if self._llm else self._served, calls, owner.generate)
        with mock.patch.object(owner, "generate", watcher):
            yield calls

    def generated(self, calls: Calls, learners: list[str]) -> Generated:
        """All ranks ask together."""
        if self._config.vllm_mode == "server":
            calls = from_every_rank(calls)[0]
        elif (size := self._config.vllm_tensor_parallel_size) > 1:
            first = rank_and_world_size()[0] // size * size
            calls.pieces = list(chain(*from_every_rank(calls.pieces)[first : first + size]))
        generated = Generated(drawn=calls.drawn)
        for settings in calls.settings or [{}]:
            known = {f"sampling.{key}": value for key, value in settings.items() if value is not None}
            generated.note(report_of(calls.pieces, learners, known, "vLLM"))
        return generated

    def disconnect(self) -> None:
        """As TRL does at exit. A server may refuse the next launch otherwise."""
        if self._client is not None:
            with suppress(Exception):
                self._client.close_communicator()

    def _colocated(self, calls: Calls, generate: Any, *arguments: Any, **keywords: Any) -> Any:
        calls.pieces = calls.pieces or list(chain(*self._llm.apply_model(read_pieces)))
        given = keywords.get("sampling_params", arguments[1] if len(arguments) > 1 else None)
        for parameters in given if isinstance(given, list) else filter(None, [given]):
            calls.settings.append(sampling_settings(lambda name: getattr(parameters, name, None)))  # noqa: B023
            parameters.logprobs = parameters.logprobs or 0  # RLOO asks for none; asking changes no draw
        requests = theirs(generate, *arguments, **keywords)
        calls.drawn += draws_of(requests)
        return requests

    def _served(self, calls: Calls, generate: Any, *arguments: Any, **keywords: Any) -> Any:
        calls.pieces = calls.pieces or self._served_pieces()
        call = theirs(inspect.signature(generate).bind, *arguments, **keywords)
        call.apply_defaults()
        calls.settings.append(sampling_settings((call.arguments | (call.arguments.get("generation_kwargs") or {})).get))
        if call.arguments.get("logprobs", 0) is None:
            call.arguments["logprobs"] = 0
        answer = theirs(generate, *call.args, **call.kwargs)
        if isinstance(answer, dict):
            tokens = answer["completion_ids"]
            each = len(tokens) // max(1, len(answer["prompt_ids"]))
            for at, own in enumerate(tokens):
                logprobs = _of_the_drawn(answer, at) if answer.get("logprobs") else []
                support = answer["sampling_mask"][at] if answer.get("sampling_mask") else None
                calls.drawn.append(draw(answer["prompt_ids"][at // each], own, logprobs, support))
        return answer

    def _served_pieces(self) -> list[Piece]:
        """Only of a server that has the reader: an unknown method can bring its workers down."""
        client = self._client
        info = theirs(client.get_server_info) if hasattr(client, "get_server_info") else {}
        if not str(info.get("parallel_config", {}).get("worker_extension_cls")).endswith(WeightReader.__name__):
            return []
        asked = {"method": WeightReader.rlqual_weights.__name__}
        answer = theirs(client.session.post, f"{client.base_url}/collective_rpc", json=asked, timeout=_ANSWER_SECONDS)
        return list(chain(*answer.json()["results"])) if answer.ok else []


def _of_the_drawn(answer: dict[str, Any], at: int) -> list[float | None]:
    """A server may give each token's rivals too."""
    if not answer.get("logprob_token_ids"):
        return list(answer["logprobs"][at])
    places = zip(answer["logprobs"][at], answer["logprob_token_ids"][at], answer["completion_ids"][at], strict=False)
    return [values[ids.index(token)] for values, ids, token in places]
