"""From a model's name to a folder, and that folder's digest."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from rlqual.errors import InputError
from rlqual.files import listing_digest, sha256_file
from rlqual.text import suggest

TINY_MODELS = ("tiny", "tiny-ouro", "tiny-hrm")

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_WANTED = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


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
    files = [folder / name for name in _shards(folder / _INDEX)]
    if missing := [file.name for file in files if not file.is_file()]:
        raise InputError(f"model.name: {folder} lacks {missing[0]}. Fetch the model again.")
    return files


def _shards(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index}: not an index of weight files ({error}). Fetch the model again.") from None


def weight_files_sha256(folder: Path, hash_file: Callable[[Path], str] = sha256_file) -> str:
    """A single file's own SHA-256; for several, that of their `sha256sum` listing in name order."""
    files = weight_files(folder)
    if len(files) == 1:
        return hash_file(files[0])
    return listing_digest({file.name: hash_file(file) for file in files})


def _download(name: str, revision: str) -> Path:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        with disable_progress_bars():
            return _snapshot(name, revision)
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"model.name: `{name}` is not a folder, and the hub did not give it at revision `{revision}` ({reason}). "
            f"Check the name and the network, or log in if the model is gated.{suggest(name, TINY_MODELS)}"
        ) from None


def _snapshot(name: str, revision: str) -> Path:
    """File by file, as `snapshot_download` waits for ever on a silent hub, and offline insists on every match."""
    from huggingface_hub import constants, hf_hub_download, model_info, try_to_load_from_cache

    try:
        listed = model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).siblings or []
    except Exception:
        if isinstance(cached := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(cached).parent
        raise
    names = {file.rfilename for file in listed}
    first = "adapter_config.json" if "config.json" not in names and "adapter_config.json" in names else "config.json"
    folder = Path(hf_hub_download(name, first, revision=revision)).parent  # named after the commit

    def fetch(wanted: list[str]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda file: hf_hub_download(name, file, revision=folder.name), names.intersection(wanted)))

    fetch([file for file in names if any(fnmatch(file, pattern) for pattern in _WANTED)])
    fetch(_shards(folder / _INDEX) if _WEIGHTS not in names and _INDEX in names else [_WEIGHTS])
    return folder
