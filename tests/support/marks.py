import pytest


def long_but(cases, *quick):
    """For `parametrize`: only the cases with these names, or at these places, run in the default suite."""
    assert all(isinstance(one, int) or one in cases for one in quick)
    return [
        case if at in quick or (isinstance(case, str) and case in quick) else _long(case)
        for at, case in enumerate(cases)
    ]


def _long(case):
    if hasattr(case, "marks"):
        return pytest.param(*case.values, marks=[*case.marks, pytest.mark.long], id=case.id)
    return pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.long)
