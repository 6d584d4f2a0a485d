"""Sets a file aside before a checked job changes or deletes it, and puts it back when the phase is over."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlqual.errors import RlqualError
from rlqual.guard.places import cache_home, is_cache, is_installed


class Keeper:
    """All processes of a phase share its folder. The originals lie under `kept`, by their full paths."""

    def __init__(self, folder: Path, run: Path) -> None:
        self._kept, self._made, self._saved = folder / "kept", folder / "made", folder / "saved"
        self._moved, self._removed = folder / "moved", folder / "removed"
        self._run = Path(os.path.realpath(run))

    def keep(self, name: str, *, in_place: bool, emptied: bool = False, even_cached: bool = False) -> None:
        """Before `name`, a file or a tree, is removed or replaced, or else written `in_place`."""
        path = Path(os.path.realpath(name)) if in_place else _entry(name)
        if not in_place and self._run.is_relative_to(path):
            raise RlqualError(f"the job removes {path}, and the run folder with it. Choose an --out elsewhere.")
        if path.is_relative_to(self._run) or is_installed(str(path)) or (is_cache(str(path)) and not even_cached):
            return
        for each in [path] if in_place else _tree(path):
            if not in_place and each.is_dir() and not each.is_symlink():
                _mark(self._removed, each)
            if os.path.lexists(original := _under(self._kept, each)):
                continue
            if not os.path.lexists(each) or any(_marker(self._made, at).exists() for at in (each, *each.parents)):
                _mark(self._made, each)
            elif each.is_symlink() or each.is_file():
                self._keep_file(each, original)
            elif each.is_dir() and not in_place:
                original.mkdir(parents=True, exist_ok=True)
        # Under whatever name it has by now, it may be an original's other link. The job gets a file of its own.
        if in_place and path.is_file() and path.stat().st_nlink > 1:
            own = path.with_name(f".rlqual-{os.getpid()}")
            own.touch() if emptied else shutil.copy2(path, own)
            own.replace(path)

    def moving(self, source: str, target: str) -> None:
        """Once both are kept. An original leaves no second name behind, and a checkpoint goes under any name."""
        start, end = _entry(source), _entry(target)
        for old in () if end.is_relative_to(self._run) else _tree(start):
            new = end / old.relative_to(start)
            if not os.path.lexists(new) and not os.path.lexists(_under(self._kept, new)):
                _mark(self._made, new)
                marks = _marker(self._moved, old), _marker(self._saved, old), _marker(self._saved, old.parent)
                if any(map(os.path.lexists, (_under(self._kept, old), *marks))):
                    _mark(self._moved, new)

    def making(self, folder: str) -> None:
        if not os.path.lexists(folder):
            self.keep(folder, in_place=False)

    def saving_checkpoint(self, name: str) -> None:
        """What the job adds beside it goes too, or the real job might resume from it."""
        _mark(self._saved, Path(os.path.realpath(name)).parent)

    def restore(self) -> None:
        saved, moved = _marked(self._saved), _marked(self._moved)
        for path in sorted(_marked(self._made), reverse=True):
            if path == _entry(str(path)) and (path in moved or path in saved or path.parent in saved):
                with suppress(OSError):
                    path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        for home in sorted(_marked(self._removed)):  # a link in a folder's place would lead its files astray
            if home.is_symlink() and _under(self._kept, home).is_dir():
                home.unlink(missing_ok=True)
        failures = []
        for folder, inner, names in os.walk(self._kept, topdown=False):
            home = Path("/", Path(folder).relative_to(self._kept))
            with suppress(OSError):
                home.mkdir(parents=True, exist_ok=True)
            for name in [*names, *(name for name in inner if Path(folder, name).is_symlink())]:
                try:
                    _put_back(Path(folder, name), home / name)
                except OSError as error:
                    failures.append(f"{home / name} could not be put back ({error.strerror}). It is kept in {folder}.")
            with suppress(OSError):
                Path(folder).rmdir()
        for marks in (self._made, self._saved, self._moved, self._removed):
            shutil.rmtree(marks, ignore_errors=True)
        if failures:
            raise RlqualError(" ".join(failures))

    def _keep_file(self, path: Path, original: Path) -> None:
        original.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(path, original, follow_symlinks=False)
        except OSError:  # another file system, or another process was first
            draft = shutil.copy2(path, self._kept.with_name(f"draft-{os.getpid()}"), follow_symlinks=False)
            if not os.path.lexists(original):
                Path(draft).rename(original)
        _claim(path, original)


def _entry(name: str) -> Path:
    """With no link above it. It may be one itself."""
    return Path(os.path.realpath(Path(name).parent), Path(name).name)


def _tree(path: Path) -> Iterator[Path]:
    yield path
    for entry in path.iterdir() if path.is_dir() and not path.is_symlink() else ():
        yield from _tree(entry)


def _claim(path: Path, original: Path) -> None:
    """Of two checks that set one file aside, the second would put back the first one's scribbles."""
    claim = _claim_of(path)
    with suppress(OSError):
        if claim.exists() and (other := claim.readlink()) != original:
            original.unlink()
            raise RlqualError(f"another check has set {path} aside, as {other}. Let it end, or move that file back.")
        claim.parent.mkdir(parents=True, exist_ok=True)
        claim.unlink(missing_ok=True)
        claim.symlink_to(original)


def _claim_of(path: Path) -> Path:
    return cache_home() / "rlqual" / "set-aside" / hashlib.sha256(bytes(path)).hexdigest()


def _put_back(original: Path, place: Path) -> None:
    try:
        original.replace(place)
    except OSError:
        draft = shutil.copy2(original, place.with_name(f".rlqual-{os.getpid()}"), follow_symlinks=False)
        Path(draft).replace(place)
    original.unlink(missing_ok=True)  # a rename leaves both names of one file
    with suppress(OSError):
        _claim_of(place).unlink()


def _under(folder: Path, path: Path) -> Path:
    return folder / path.relative_to("/")


def _marker(folder: Path, path: Path) -> Path:
    return _under(folder, path) / ".marked"


def _mark(folder: Path, path: Path) -> None:
    _under(folder, path).mkdir(parents=True, exist_ok=True)
    _marker(folder, path).touch()


def _marked(folder: Path) -> set[Path]:
    return {Path("/", marker.parent.relative_to(folder)) for marker in folder.rglob(".marked")}
