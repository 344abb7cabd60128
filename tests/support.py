"""What tests of several layers share."""

import os
import random

from attnloom.backends import prepared, registry


def sample(items, count, salt):
    """`count` of the items, in their order. PROPERTY_SCALE multiplies that number, and PROPERTY_SEED picks others."""
    count = min(len(items), round(count * float(os.environ.get("PROPERTY_SCALE", "1"))))
    places = random.Random(f"{salt} {os.environ.get('PROPERTY_SEED', '0')}").sample(range(len(items)), count)
    return [items[place] for place in sorted(places)]


def forget_choices():
    """The next call checks its arguments, chooses its back end and warns anew."""
    prepared.prepare.cache_clear()
    registry.warn_once.cache_clear()
