"""Parameters that run only in the full tier."""

import pytest


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def full_except(values, *always):
    return [value if value in always else full(value) for value in values]
