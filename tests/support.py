"""What tests of several layers share."""

import os
import random

from attnloom.backends import prepared, registry

SCALE = float(os.environ.get("PROPERTY_SCALE", "1"))  # multiplies the size of every sample
SEED = int(os.environ.get("PROPERTY_SEED", "0"))  # picks other samples


def sample(items, count, salt):
    """`count` of the items, in their order."""
    places = random.Random(f"{salt} {SEED}").sample(range(len(items)), min(len(items), round(count * SCALE)))
    return [items[place] for place in sorted(places)]


def forget_choices():
    """The next call checks its arguments, chooses its back end and warns anew."""
    prepared.prepare.cache_clear()
    registry.warn_once.cache_clear()
