"""Sets a file aside before a checked job changes or deletes it, and puts it back when the phase is over."""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from rlqual.errors import RlqualError
from rlqual.guard.places import cache_home, is_cache, is_installed


class Keeper:
    """All processes of a phase share its folder. The originals lie under `kept`, by their full paths."""

    def __init__(self, folder: Path, run: Path) -> None:
        self._kept, self._made, self._saved = folder / "kept", folder / "made", folder / "saved"
        self._run = f"{os.path.realpath(run)}/"

    def keep(self, name: str, *, in_place: bool, emptied: bool = False) -> None:
        """Before `name`, a file or a tree, is removed or replaced, or else written `in_place`."""
        path = Path(os.path.realpath(name) if in_place else Path(os.path.realpath(Path(name).parent), Path(name).name))
        if f"{path}/".startswith(self._run) or is_installed(str(path)) or is_cache(str(path)):
            return
        if not os.path.lexists(path):
            _mark(self._made, path)
        elif path.is_dir() and not path.is_symlink():
            if not in_place:
                if not _marker(self._made, path).exists():
                    _under(self._kept, path).mkdir(parents=True, exist_ok=True)
                for entry in path.iterdir():
                    self.keep(str(entry), in_place=False)
        elif (path.is_file() or path.is_symlink()) and not _marker(self._made, path).exists():
            self._keep_file(path, in_place, emptied)

    def making(self, folder: str) -> None:
        if not os.path.lexists(folder):
            self.keep(folder, in_place=False)

    def saving_checkpoint(self, name: str) -> None:
        """What the job adds beside it goes too, or the real job might resume from it."""
        _mark(self._saved, Path(os.path.realpath(name)).parent)

    def restore(self) -> None:
        saved = _marked(self._saved)
        for path in sorted(_marked(self._made), reverse=True):
            with suppress(OSError):
                if path in saved:
                    path.rmdir()
                elif path.parent in saved:
                    path.unlink()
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
        for marks in (self._made, self._saved):
            shutil.rmtree(marks, ignore_errors=True)
        if failures:
            raise RlqualError(" ".join(failures))

    def _keep_file(self, path: Path, in_place: bool, emptied: bool) -> None:
        original = _under(self._kept, path)
        if not os.path.lexists(original):
            original.parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link(path, original, follow_symlinks=False)
            except OSError:  # another file system, or another process was first
                draft = shutil.copy2(path, self._kept.with_name(f"draft-{os.getpid()}"), follow_symlinks=False)
                if not os.path.lexists(original):
                    Path(draft).rename(original)
            _claim(path, original)
        if in_place and path.samefile(original):  # the job gets a file of its own
            own = path.with_name(f".rlqual-{os.getpid()}")
            own.touch() if emptied else shutil.copy2(path, own)
            own.replace(path)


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
