"""From a model's name to a folder, and that folder's digest."""

import hashlib
import json
from pathlib import Path

from rlqual.errors import InputError
from rlqual.files import sha256_file
from rlqual.text import suggest

TINY_MODELS = ("tiny", "tiny-ouro", "tiny-hrm")

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "model*.safetensors"]


def locate(name: str, revision: str = "main") -> Path:
    """Builds a tiny model or downloads a hub one, unless that is done already."""
    if name in TINY_MODELS:
        from rlqual.models.tiny import tiny_folder

        return tiny_folder(name)
    path = Path(name).expanduser()
    if path.is_file():
        raise InputError(f"model.name: {path} is a file. Name the folder that holds config.json.")
    if not path.is_dir() and (path.is_absolute() or name.startswith(".")):
        raise InputError(f"model.name: there is no folder {path}.")
    folder = path.resolve() if path.is_dir() else _download(name, revision)
    if not (folder / "config.json").is_file():
        hint = " An adapter goes under model.lora.path." if (folder / "adapter_config.json").is_file() else ""
        raise InputError(f"model.name: {name} has no config.json, so it is not a transformers model.{hint}")
    weight_files(folder)
    return folder


def weight_files(folder: Path) -> list[Path]:
    if (folder / _WEIGHTS).is_file():
        return [folder / _WEIGHTS]
    if not (folder / _INDEX).is_file():
        raise InputError(
            f"model.name: {folder} has no {_WEIGHTS}. Pickled weights are not read: "
            "save the model again with `save_pretrained`."
        )
    try:
        files = [
            folder / name for name in sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder / _INDEX}: not an index of weight files ({error}). Fetch the model again.") from None
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"model.name: {folder} lacks {missing[0]}. Fetch the model again.")
    return files


def weight_files_sha256(folder: Path) -> str:
    """A single file's own SHA-256; for several, that of their `sha256sum` listing in name order."""
    files = weight_files(folder)
    if len(files) == 1:
        return sha256_file(files[0])
    return hashlib.sha256("".join(f"{sha256_file(file)}  {file.name}\n" for file in files).encode()).hexdigest()


def _download(name: str, revision: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=_WANTED))
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"model.name: `{name}` is not a folder, and the hub did not give it at revision `{revision}` ({reason}). "
            f"Check the name and the network, or log in if the model is gated.{suggest(name, TINY_MODELS)}"
        ) from None
