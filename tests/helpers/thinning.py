"""A pytest plugin: `-p helpers.thinning --one-in N` runs every Nth case of each test function, and at least one.

Each function starts at another case, so functions that share their parameters cover different ones.
"""

import itertools

import pytest


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1)


@pytest.hookimpl(trylast=True)  # after `-m` and `-k`
def pytest_collection_modifyitems(config, items):
    step, kept = config.getoption("--one-in"), []
    for turn, (_, cases) in enumerate(itertools.groupby(items, lambda item: item.function)):
        cases = list(cases)
        kept += cases[turn % min(step, len(cases)) :: step]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept
