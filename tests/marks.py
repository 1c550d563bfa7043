"""Marks that say which of a test's cases CI runs."""

import pytest

AS_FOR_USERS = {"xla_backend_extra_options": "", "xla_backend_optimization_level": 3}  # options that undo conftest.py


def in_ci(cases, *chosen, rotating=()):
    """For `parametrize`: CI runs the cases at the chosen indices, and the rotating ones in turn. `--all` runs all."""

    def marks(index):
        if index in chosen:
            return ()
        return pytest.mark.rotating if index in rotating else pytest.mark.thorough

    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=marks(index)) for index, row in enumerate(rows)]


def in_turn(cases, *chosen):
    """For `parametrize`: CI runs the cases at the chosen indices, and all the others in turn."""
    return in_ci(cases, *chosen, rotating=range(len(cases)))
