"""Each kind of property notices an off-by-one that is planted for it."""

from unittest import mock

import pytest

from attnloom.backends.portable.blockwise import _Walk
from attnloom.expr import bounds
from attnloom.expr.nodes import Op
from attnloom.schedule.plan import plan
from tests.conformance.targets import TorchTarget
from tests.properties import test_back_ends, test_expressions


@pytest.mark.parametrize(
    "check", [test_expressions.test_bounds_contain_the_values, test_expressions.test_empty_and_full_are_proofs]
)
def test_a_bound_that_is_one_too_tight(check):
    right = bounds._condition

    def planted(node, args):
        found = right(node, args)
        return found._replace(high=args[0].low < args[1].high) if node.op is Op.LE else found

    plan.cache_clear()
    try:
        with mock.patch.object(bounds, "_condition", planted), pytest.raises(AssertionError):
            check(range)
    finally:
        plan.cache_clear()


@pytest.mark.parametrize(
    "check", [test_back_ends.test_emitters_agree_with_the_functions, test_back_ends.test_shapes_strides_and_dtypes]
)
def test_a_back_end_whose_keys_are_one_off(check):
    right = _Walk._index
    planted = mock.patch.object(_Walk, "_index", lambda walk, side, tile: (right(walk, side, tile) - side).clamp(min=0))
    with planted, pytest.raises(AssertionError, match=r"error|infinities"):
        check(TorchTarget("portable"), range)
