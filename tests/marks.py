import pytest

AS_FOR_USERS = {"xla_backend_extra_options": "", "xla_backend_optimization_level": 3}  # options that undo conftest.py


def in_ci(cases, *chosen):
    """For `parametrize`: CI runs the cases at these places, and `--all` the rest."""
    marks = [[pytest.mark.thorough] * (place not in chosen) for place in range(len(cases))]
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=own) for row, own in zip(rows, marks, strict=True)]
