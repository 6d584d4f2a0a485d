"""Notes the files and variables that this process uses: by an audit hook, and by wrapping what the hook cannot see."""
# A job's words need be no valid paths, and its links must not be followed.
# ruff: noqa: PTH100, PTH112, PTH113, PTH119, PTH120

import functools
import importlib.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from rlqual.errors import theirs
from rlqual.guard.commands import named_paths, shell_targets
from rlqual.guard.import_hook import after_import
from rlqual.guard.journal import Journal, Kind
from rlqual.guard.keeper import Keeper
from rlqual.guard.places import HUB_FILE, caller, is_cache, is_installed, is_users, user_is_on_stack

_MODEL_FILES = ("config.json", "adapter_config.json", "tokenizer_config.json")
# Module, function, the path's position and keyword, and what is done with it.
_NATIVE = (
    ("torch", "save", 1, "f", "save"),
    ("torch.serialization", "save", 1, "f", "save"),
    ("torch.jit", "save", 1, "f", "save"),
    ("safetensors.torch", "serialize_file", 1, "filename", "save"),
    ("safetensors.numpy", "serialize_file", 1, "filename", "save"),
    ("tokenizers", "Tokenizer.save", 1, "path", "write"),
    ("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "write"),
    ("safetensors", "safe_open", 0, "filename", "read"),
    ("safetensors.torch", "safe_open", 0, "filename", "read"),
    ("tokenizers", "Tokenizer.from_file", 0, "path", "read"),
    ("pyarrow", "memory_map", 0, "path", "read"),
    ("pyarrow.parquet", "read_table", 0, "source", "read"),
    ("pyarrow.parquet", "ParquetFile.__init__", 1, "source", "read"),
    ("pyarrow.csv", "read_csv", 0, "input_file", "read"),
    ("pyarrow.json", "read_json", 0, "input_file", "read"),
    ("datasets.data_files", "DataFilesList.__init__", 1, "data_files", "read"),  # also when its cache answers
)
_watcher: "_Watcher | None" = None
_FRAMEWORK_VARIABLE = re.compile(
    r"(?!.*(CACHE|HOME|DIR|PATH|LOG|VERBOS|DEBUG|TRACE|WARN|PROGRESS|OFFLINE|ALLOC|NCCL|PORT$|HOST|IS_CI|SILENCE))"
    r"((ACCELERATE|TRL|TRANSFORMERS|PEFT|FSDP|DEEPSPEED|PARALLELISM_CONFIG|VLLM|TORCH|TORCHDYNAMO|PYTORCH)_\w+|WORLD_SIZE)"
)
_NATIVE_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")


def watch(journal: Journal, keeper: Keeper | None = None, is_training: Callable[[], bool] = bool) -> None:
    """For the rest of this process's life. Without a `keeper` the job is ours, and only the user's code counts."""
    global _watcher
    _watcher = watcher = _Watcher(journal, keeper, is_training)
    sys.addaudithook(watcher.audit)
    _watch_variables(frameworks=keeper is not None)
    for module, name, position, keyword, use in _NATIVE:
        after_import(module, functools.partial(watcher.wrap, name, position, keyword, use))
    if keeper:  # a wrapper script may have made up the arguments
        for kind, path in named_paths(sys.orig_argv[1:]):
            note(kind, path)


def note(kind: Kind, name: str) -> None:
    if _watcher is not None:
        _watcher.quietly(_watcher.journal.note, kind, name)


def finally_do(action: Callable[[], None]) -> None:
    """For a process that is about to end: its other threads touch no further file."""
    if _watcher is not None:
        _watcher.ending = True
        time.sleep(0.2)  # for a write that has just been let through
        _watcher.quietly(action, last=True)


def note_imports(but: Collection[str] = ()) -> None:
    """The interpreter that trains, and what it has imported so far. It costs nothing while that stays the same."""
    if _watcher is None or _watcher.imported == (imported := (len(sys.modules), len(sys.path))):
        return
    _watcher.imported = imported
    note("python", sys.executable)
    for folder in sys.path:
        note("path", os.path.abspath(folder))
    for name in {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names - {"rlqual", *but}:
        note("module", name)


class _Watcher:
    def __init__(self, journal: Journal, keeper: Keeper | None, is_training: Callable[[], bool]) -> None:
        self.journal, self._keeper, self._is_training = journal, keeper, is_training
        self._thread, self.ending = threading.local(), False
        self.imported = 0, 0  # modules and folders to look in, when they were last noted
        self._events: dict[str, Callable[..., None]] = {
            "open": self._open,
            "os.listdir": self._list,
            "os.scandir": self._list,
            "os.mkdir": self._make_folder,
            "os.remove": self._remove,
            "os.rmdir": self._remove_empty,
            "shutil.rmtree": self._remove,
            "os.rename": self._rename,
            "os.symlink": self._link,
            "os.truncate": lambda path, _: self._write(path, emptied=False),
            "os.system": self._shell,
            "subprocess.Popen": lambda _, words, *rest: self._shell(*words),
            "sqlite3.connect": self._connect,
        }

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._events:
            self.quietly(self._events[event], *arguments)

    def quietly(self, action: Callable[..., None], *arguments: Any, last: bool = False) -> None:
        """Our own files are not the job's. An OSError goes through: what cannot be kept must not be overwritten."""
        if not getattr(self._thread, "busy", False):
            while self.ending and not last:
                time.sleep(1)
            self._thread.busy = True
            try:
                with suppress(ValueError, TypeError, FileNotFoundError, NotADirectoryError):  # the call itself will say
                    action(*arguments)
            finally:
                self._thread.busy = False

    def wrap(self, name: str, position: int, keyword: str, use: str, module: ModuleType) -> None:
        owner_name, _, attribute = name.rpartition(".")
        owner = getattr(module, owner_name, None) if owner_name else module
        if (function := getattr(owner, attribute, None)) is None:
            return
        actions: dict[str, Any] = {"read": self._read_natively, "write": self._write, "save": self._save}

        @functools.wraps(function, updated=())
        def watched(*arguments: Any, **keywords: Any) -> Any:
            self.quietly(actions[use], arguments[position] if len(arguments) > position else keywords.get(keyword))
            return theirs(function, *arguments, **keywords)

        watched.__module__, watched.__qualname__ = module.__name__, name  # by which it is pickled
        with suppress(TypeError):  # a native class may be sealed
            setattr(owner, attribute, watched)

    def _open(self, name: Any, mode: str | None, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_RDWR) and not set(mode or "") & set("wax+"):
            self._read(_absolute(name))
        elif not os.path.isdir(name) and not (flags & os.O_EXCL and os.path.lexists(name)):  # tempfile names a folder
            self._write(name, emptied=bool(flags & os.O_TRUNC))

    def _read(self, path: str) -> None:
        path = importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
        if is_installed(path) or not (self._keeper or user_is_on_stack()):
            return
        if str((reader := caller()).f_globals.get("__name__")).startswith("rlqual."):
            return
        by_user = is_users(reader)
        is_input = not is_cache(path) or HUB_FILE.match(path) or path.endswith("/accelerate/default_config.yaml")
        if (by_user or is_input) if os.path.isfile(path) else (by_user and not os.path.lexists(path)):
            self.journal.note("read", path)
            if not by_user and os.path.basename(path) in _MODEL_FILES:
                self.journal.note("model", os.path.dirname(path))

    def _read_natively(self, names: Any) -> None:
        for name in map(os.fsdecode, names if isinstance(names, list) else [names]):
            if name.startswith("hf://"):
                self.journal.note("hub", name)
            elif remote := re.match(r"(?!file)(\w+://)(?:[^/]*@)?([^/?]*)", name):
                self.journal.note("unseen", f"the data at {remote[1]}{remote[2]}")
            elif os.path.isdir(name):
                self.journal.note("named", _absolute(name))
            else:
                self._read(_absolute(name.removeprefix("file://")))

    def _connect(self, database: Any) -> None:
        """SQLite does not tell whether it is an input or an output."""
        if os.path.isfile(path := _absolute(database)) and not is_installed(path) and not is_cache(path):
            self.journal.note("unseen", f"the database {path}")

    def _list(self, name: Any) -> None:
        if is_users(reader := caller()) or reader.f_globals.get("__name__", "").startswith("fsspec."):
            self.journal.note("listed", _absolute(name or "."))

    def _make_folder(self, name: Any, mode: int, descriptor: int) -> None:
        if descriptor < 0 and not is_installed(path := _absolute(name)) and not path.endswith("__pycache__"):
            self.journal.note("output", path)
            if self._keeper:
                self._keeper.making(path)

    def _write(self, name: Any, emptied: bool = True, in_place: bool = True, saves: bool = False) -> None:
        if not is_installed(path := _absolute(name)) and "/__pycache__/" not in path:
            self.journal.note("wrote", path)
            if self._keeper:  # some loops keep their checkpoints under ~/.cache
                even_cached = saves or is_users(caller(past="shutil"))
                self._keeper.keep(path, in_place=in_place, emptied=emptied, even_cached=even_cached)

    def _save(self, name: Any) -> None:
        self._write(name, saves=True)
        if self._keeper and self._is_training():
            self._keeper.saving_checkpoint(_absolute(name))

    def _remove(self, name: Any, descriptor: int | None = None) -> None:
        if descriptor is None or descriptor < 0:  # else within an rmtree, which was seen whole
            self._write(name, in_place=False)

    def _remove_empty(self, name: Any, descriptor: int) -> None:
        if descriptor < 0 and not any(Path(os.fsdecode(name)).iterdir()):
            self._remove(name)

    def _link(self, target: Any, name: Any, descriptor: int) -> None:
        if not os.path.lexists(name):
            self._remove(name, descriptor)

    def _rename(self, source: Any, target: Any, *descriptors: int) -> None:
        for name, descriptor in zip((source, target), descriptors, strict=True):
            self._remove(name, descriptor)
        if self._keeper and max(descriptors) < 0 and not is_installed(path := _absolute(target)):
            self._keeper.moving(_absolute(source), path)

    def _shell(self, *words: Any) -> None:
        line = " ".join(map(os.fsdecode, words))
        if os.path.basename(line.partition(" ")[0]).startswith("python"):  # which is watched itself
            return
        for path, in_place in shell_targets(line):
            self._write(path, emptied=False, in_place=in_place)


def _absolute(name: Any) -> str:
    return os.path.abspath(os.fsdecode(name))


def _watch_variables(frameworks: bool) -> None:
    """Those that the user's code depends on, and with `frameworks` those that are their settings."""
    kind: Any = type(os.environ)
    get, put, names = kind.__getitem__, kind.__setitem__, kind.__iter__
    assigned: set[Any] = set()
    listed: dict[Any, Any] = {}  # a name that comes back as the very object that was listed is part of a copy

    def watched_get(self: Any, name: Any) -> Any:
        is_lookup = isinstance(name, str | bytes) and name not in assigned and listed.get(name) is not name
        if is_lookup and (is_users(caller()) or (frameworks and _FRAMEWORK_VARIABLE.fullmatch(os.fsdecode(name)))):
            note("variable", os.fsdecode(name))
        return theirs(get, self, name)

    def watched_put(self: Any, name: Any, value: Any) -> None:
        theirs(put, self, name, value)
        assigned.add(name)

    def watched_names(self: Any) -> Iterator[Any]:
        if is_users(frame := caller()):
            note("unseen", f"variables that {Path(frame.f_code.co_filename).name} takes from a copy of them all")
            for constant in frame.f_code.co_consts:
                if isinstance(constant, str) and re.fullmatch(r"[A-Z][A-Z\d_]+", constant):
                    note("variable", constant)
        found = list(names(self))
        listed.update(zip(found, found, strict=True))
        return iter(found)

    kind.__getitem__, kind.__setitem__, kind.__iter__ = watched_get, watched_put, watched_names
    for name in _NATIVE_VARIABLES if frameworks else ():
        note("variable", name)
