import pytest


def long_but(cases, *quick):
    """For `parametrize`: only the cases at these places run in the default suite."""
    return [case if at in quick else _long(case) for at, case in enumerate(cases)]


def _long(case):
    if hasattr(case, "marks"):
        return pytest.param(*case.values, marks=[*case.marks, pytest.mark.long], id=case.id)
    return pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long)
