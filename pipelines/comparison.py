"""The stage that compares launch logs, and signs the result if it is given a folder."""

import sys
from collections.abc import Sequence
from pathlib import Path

from rlqual import __version__
from rlqual.compare.as_json import outline, write_json
from rlqual.compare.as_text import markdown
from rlqual.compare.comparison import Comparison, Options, compare_logs
from rlqual.errors import InputError
from rlqual.receipts import seal, signing_key
from rlqual.text import printable


def compare(logs: Sequence[Path], options: Options, out: Path | None = None, key: Path | None = None) -> Comparison:
    """With `out`, writes comparison.json, comparison.md and a receipt there. The folder must be new or empty."""
    if out is None:
        if key is not None:
            raise InputError("--key signs a saved comparison. Name a folder for it with --out.")
        return compare_logs(logs, options)
    try:
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out}: is not an empty folder, and a receipt covers all that is there. Use a new one.")
        comparison = compare_logs(logs, options)
        signer = signing_key(key)
        out.mkdir(parents=True, exist_ok=True)
        with (out / "comparison.json").open("x", encoding="utf-8") as file:
            write_json(comparison, file)
        (out / "comparison.md").write_text(markdown(comparison), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}). Choose another --out.") from None
    asked = {"intended": list(options.intended), "labels": list(options.labels)}
    seal(out, outline(comparison) | {"options": asked, "rlqual": __version__}, signer, kind="comparison")
    new_key = f" with a new key, {signer.path}" if signer.created else ""
    print(printable(f"Signed {out}{new_key}."), file=sys.stderr)
    return comparison
