"""Checks the advice for a bucket's refusals, from the errors alone."""

import pytest

from jaxserve.utils.storage import refusal


@pytest.mark.parametrize(("caller", "advice"), [("Anonymous caller", "credentials"), ("a@b.c", "objectViewer")])
def test_a_forbidden_read_advises_signing_in_only_if_the_caller_is_anonymous(caller, advice):
    error = OSError(f"Forbidden: b/models/o\n{caller} does not have storage.objects.list access")
    assert advice in refusal(error, "list")
