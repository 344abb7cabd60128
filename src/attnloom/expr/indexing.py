"""Indexing a stand-in that has axes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from attnloom.expr import views
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import const
from attnloom.expr.stand_ins import StandIn, recorder_of, share
from attnloom.expr.views import View


def indexed(whole: StandIn, keys: tuple[Any, ...]) -> Any:
    """torch's rules: single indices act first, and arrays of indices then as in NumPy."""
    recorder, x = whole.recorder, whole.recorder.view(whole)
    count = sum(key is not None and key is not ... for key in keys)
    if count > x.ndim:
        raise IndexError(*trace_error(f"gives {count} indices to an array of {x.ndim} axes", "Drop some.").args)
    axis, arrays = 0, {}
    for key in keys:
        if key is ...:
            axis += whole.ndim - count
        elif key is None:
            x, axis = views.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])), axis + 1
        elif isinstance(key, slice):
            if recorder_of((key.start, key.stop, key.step)):
                raise trace_error("slices at a traced value", "Index with `start + arange(count)`, or use `where`.")
            x, axis = views.sliced(x, axis, key), axis + 1
        elif type(key) is int or isinstance(key, np.integer):
            if not -x.shape[axis] <= key < x.shape[axis]:
                raise IndexError(*trace_error(f"reads entry {key} of {x.shape[axis]}", "Stay within the axis.").args)
            x = views.gather(x, [axis], [View.single(const(int(key % x.shape[axis])))], axis)
        else:
            index = views.elementwise(functools.partial(recorder.inside, length=x.shape[axis]), recorder.view(key))
            if index.shape:
                arrays[axis], axis = index, axis + 1
            else:
                x = views.gather(x, [axis], [index], axis)
    if arrays:
        axes = list(arrays)
        return recorder.wrap(views.gather(x, axes, list(arrays.values()), axes[0] * (axes[-1] - axes[0] < len(axes))))
    return recorder.wrap(x) if recorder_of(keys) else share(recorder.wrap(x), whole, lambda base: indexed(base, keys))
