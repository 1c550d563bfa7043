import pytest


def in_ci(cases, *chosen):
    """For `parametrize`: CI runs the cases at these places, and `--all` the rest."""
    marks = [[pytest.mark.thorough] * (place not in chosen) for place in range(len(cases))]
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=own) for row, own in zip(rows, marks, strict=True)]
