"""The digest of a reward's source: its file, and the modules beside it that it imports."""

import ast
import functools
import hashlib
import warnings
from collections.abc import Iterator
from pathlib import Path

from rlqual.redaction import without_secrets
from rlqual.streams import decode


def source_sha256(source: bytes, path: Path, *, public: bool = False) -> str:
    """The file's own SHA-256 if it imports no neighbour. A `public` one leaves out their secrets."""
    files = [(file, file.read_bytes()) for file in neighbours(source, path)]
    digest = hashlib.sha256(without_secrets(path.name, source) if public else source)
    for file, content in files:
        sha256 = hashlib.sha256(without_secrets(file.name, content) if public else content).hexdigest()
        digest.update(b"\0%b\0%b" % (bytes(file.relative_to(path.parent)), sha256.encode()))
    return digest.hexdigest()


def neighbours(source: bytes, path: Path) -> list[Path]:
    """Imports are read, not run, so every process agrees."""
    found: set[Path] = set()
    pending = list(imported_neighbours(source, path, path.parent))
    while pending:
        if (file := pending.pop()) != path and file not in found:
            found.add(file)
            pending += imported_neighbours(file.read_bytes(), file, path.parent)
    return sorted(found)


def imported_neighbours(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    for level, parts in _imports(source):
        parts = (*file.relative_to(root).parts[:-level], *parts) if level else parts
        for stem in (root.joinpath(*parts[: count + 1]) for count in range(len(parts))):
            yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))


@functools.lru_cache(maxsize=128)
def _imports(source: bytes) -> list[tuple[int, tuple[str, ...]]]:
    """Each with the number of its leading dots."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(as_code(source))
    except (SyntaxError, ValueError, RecursionError):
        return []
    found: list[tuple[int, tuple[str, ...]]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(0, tuple(alias.name.split("."))) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = tuple(filter(None, (node.module or "").split(".")))
            found += [(node.level, (*module, alias.name)) for alias in node.names]
    return found


def as_code(source: bytes) -> str | bytes:
    """Python decodes its own source, but refuses the zero bytes of UTF-16, which PowerShell writes."""
    return decode(source) if b"\0" in source else source
