"""The example loop, with changes."""

from pathlib import Path

from tests.check.support import check_in, warm

EXAMPLE = (Path(__file__).parents[2] / "examples" / "plain_loop.py").read_text()


def write_example(folder, *edits):
    source = EXAMPLE
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "train.py").write_text(source)


def check_example(folder, *edits, options=None, processes=1, **wanted):
    write_example(folder, *edits)
    return check_in(folder, warm(processes=processes), options, **wanted)
