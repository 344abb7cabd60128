"""`make test` runs a seeded share of each large grid, and leaves out the slowest tests. `make test-long` runs all."""

import random

from tests.support import SCALE, SEED


def is_chosen(item):
    share = min((mark.args[0] for mark in item.iter_markers("sampled")), default=1)
    is_drawn = random.Random(f"{item.nodeid} {SEED}").random() < share * SCALE
    return is_drawn and (SCALE > 1 or not item.get_closest_marker("long"))


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)
