"""What a replay starts from. These records lie beside the weights, outside the receipt, which holds their digests."""

from dataclasses import dataclass, field
from pathlib import Path

from rlqual.evidence.arrays import Integers
from rlqual.evidence.layout import WorkerFolder


@dataclass(frozen=True)
class Architecture:
    """A stock model, by its configuration. It names no code but a class of transformers."""

    name: str
    config: str  # JSON
    attention: str
    adapters: str = "{}"  # JSON: the configuration of each LoRA adapter
    active_adapters: list[str] = field(default_factory=list)
    damped_loop: tuple[int, int, int] | None = None  # the loops, and the block's first and last layer
    loop_mix: int | None = None  # the number of learned loop weights
    adapters_in_place: bool = False  # by transformers' `add_adapter`, with no wrapper around the model


@dataclass(frozen=True)
class ModelRecord:
    """`model.json`, from the first rank."""

    architecture: Architecture | None  # None: only the trainer's own process can run it
    folder: str | None  # holds the tensors that the first version leaves out
    unwritten: dict[str, str]  # their fingerprints
    held_as: dict[str, str]  # by tensor, the dtype that it is stored in
    used_as: dict[str, str]  # and that in which the forward pass reads it
    forward_dtype: str | None
    tf32: bool
    device: str  # cpu or cuda
    module_settings: dict[str, dict[str, bool | int | float | None]]  # which a script may set on a built model
    import_path: list[str]
    environment: dict[str, str]  # what finds its libraries and its devices


@dataclass(frozen=True)
class Piece:
    """A box of one tensor that a rank holds, under a key in a safetensors file."""

    name: str
    file: str
    offset: list[int]
    key: str


@dataclass(frozen=True, eq=False)
class DropoutDraw:
    """What it takes to draw a micro-batch's dropout masks again."""

    input_ids: Integers  # [row, column], as the model got them
    attention_mask: Integers
    packed_positions: Integers | None
    generators: list[Integers]  # their bytes before the forward pass, by device
    generators_after: str  # a digest; empty if the model got other inputs than the recorder did


@dataclass(frozen=True)
class SnapshotFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model.json"

    def pieces(self, rank: int, version: int) -> Path:
        """Of the tensors that changed since the snapshot before."""
        return WorkerFolder.of(self.path, rank).record("version", version)

    def draws(self, rank: int, update: int) -> Path:
        return WorkerFolder.of(self.path, rank).record("draws", update)
