"""Each operation and its gradient against its framework's own, at the precision that functions are promised."""

import dataclasses
import random
import re
import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from jax import lax

import attnloom
from attnloom.expr.derivative import read_slopes
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.lowering import lower, wide_slots
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, TRUE, Type, const
from attnloom.expr.tracing import Role, trace
from attnloom.expr.variant import Variant
from tests.properties.catalogue import FLOAT_DTYPES, INTEGER_DTYPES, SCALARS, VECTORS, edge_values

FRAMEWORKS = {"torch": torch, "numpy": np, "jax": jnp}
NAMES = {"torch": torch, "F": torch.nn.functional, "np": np, "jax": jax, "lax": lax}
DTYPES = {"float": FLOAT_DTYPES, "integer": INTEGER_DTYPES, "number": FLOAT_DTYPES + INTEGER_DTYPES}
# JAX rounds the constants inside these to the operand's dtype before anything is recorded.
OWN_CONSTANTS = ("gelu", "selu", "leaky_relu", "deg2rad", "rad2deg", "logaddexp2", "sinc", "log10", "* 0.1")
# Where `clamp` meets a limit, or `fmax` a tie, functions keep the gradient of torch 2.13, which later releases changed.
TIES_DIFFER = not torch.func.grad(lambda x: x.clamp(min=0))(torch.zeros(()))


def stored(values, dtype):
    with np.errstate(over="ignore"):
        return values.astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)


def widened(x):
    """Arithmetic is at least float32 or int64."""
    return x.astype("int64" if "int" in x.dtype.name else "float64" if x.dtype == "float64" else "float32")


def native(framework, x):
    if framework == "torch":
        return torch.tensor(widened(x)).to(getattr(torch, x.dtype.name))
    return jnp.asarray(x) if framework == "jax" else x


@dataclasses.dataclass
class Case:
    """An expression whose operand `a` is `rows[q_idx]`, and `b` is `columns[kv_idx]`."""

    framework: str
    text: str
    rows: np.ndarray
    columns: np.ndarray
    others: dict = dataclasses.field(default_factory=dict)

    def __str__(self):
        return f"{self.framework}: {self.text} on {self.rows.dtype}{list(self.rows.shape)}"

    def value(self, a, b, i, j):
        others = {name: native(self.framework, x) for name, x in self.others.items()}
        if self.framework == "numpy" and not isinstance(i, np.integer):
            others["M"] = attnloom.table(others["M"])[0 * i + np.arange(len(others["M"]))] if others else None
        names = {"xp": FRAMEWORKS[self.framework], "a": a, "b": b, "n": (i + j) % 4}
        return eval(self.text, NAMES | names | others)

    def function(self, arrays):
        rows, columns = (attnloom.table(x) if self.framework == "numpy" else x for x in arrays)
        return lambda s, b, h, i, j: self.value(rows[i], columns[j], i, j) * 1

    def wanted(self):
        """The value of each pair, and its slopes by `a` and `b` where the framework has them."""
        i, j = (x.ravel() for x in np.indices((len(self.rows), len(self.columns))))
        a, b = widened(self.rows)[i], widened(self.columns)[j]
        with warnings.catch_warnings(action="ignore"):
            value, *slopes = getattr(self, f"_by_{self.framework}")(a, b, i, j)
        return [np.asarray(x).reshape(len(self.rows), len(self.columns), *x.shape[1:]) for x in (value, *slopes)]

    def _by_numpy(self, *args):
        return [np.array(list(map(self.value, *args))) if self.others else self.value(*args[:2], np.int8(0), 0)]

    @torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # with AVX-512, oneDNN alone makes NaN of gelu(inf)
    def _by_torch(self, *args):
        a, b, i, j = (torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in args)
        value = (
            torch.stack([*map(torch.as_tensor, map(self.value, a, b, i, j))]) if self.others else self.value(a, b, i, j)
        )
        if not value.requires_grad or "NotImplemented" in value.grad_fn.name():
            return [value.detach()]
        slopes = torch.autograd.grad(value.sum(), (a, b), materialize_grads=True)
        return [x.numpy(force=True) for x in (value, *slopes)]

    def _by_jax(self, a, b, i, j):
        def run(a, b):
            value, pull_back = jax.vjp(lambda a, b: jax.vmap(self.value)(a, b, i, j), a, b)
            return [value, *pull_back(jnp.ones_like(value))] if a.dtype.kind == value.dtype.kind == "f" else [value]

        with jax.enable_x64(True):
            return jax.jit(run)(a, b)

    def found(self):
        """The same, from the traced expression. Its type is kept by leaving out the cast to a score."""
        with jax.enable_x64(self.rows.dtype.itemsize == 8):
            arrays = [native(self.framework, x) for x in (self.rows, self.columns)]
            traced = trace(self.function(arrays), Role.SCORE, native(self.framework, np.zeros((), np.float32)))
        captures = [attnloom.arrays.library_of(x).to_numpy(x) for x in traced.arrays]
        score = lower(Variant(TRUE, traced.root, TRUE, const(0), const(0)), wide_slots(traced.scalars)).score
        evaluate = Evaluator(traced.scalars, captures)
        i, j = np.indices((len(self.rows), len(self.columns)))
        leaves = {Q_INDEX: i, KV_INDEX: j}
        slopes = [np.zeros(i.shape + self.rows.shape[1:]) for _ in arrays]
        for load, slope in read_slopes(score, tuple(range(len(captures)))):
            for array, total in zip(arrays, slopes, strict=True):
                if traced.arrays[load.attr.slot] is array:
                    *index, values = evaluate([*load.args[1:], slope], leaves)
                    np.add.at(total, (i, j, *index), values)
        exact = score.args[0] if score.op.value == "cast" else score
        return [np.broadcast_to(evaluate([exact], leaves)[0], i.shape), *slopes], exact.type


def scalar_case(framework, kind, text, dtype):
    if framework == "jax" and any(name in text for name in OWN_CONSTANTS) and dtype.endswith("16"):
        dtype = "float32"
    rows, columns = (stored(edge_values(dtype), dtype) for _ in "ab")
    if rows.dtype.kind in "iu" and any(word in text for word in ("// b", "% b", "fmod", "div(")):
        columns[columns == 0] = 1
    return Case(framework, text, rows, columns)


def vector_case(framework, text, seed):
    """Axes of 4 are written out, and those of 10 are loops. Halves make ties, and equal rows a distance of 0."""
    rng, width = np.random.default_rng(seed), 4 if seed % 2 else 10
    rows, columns = rng.integers(-4, 5, (2, 3, width)).astype(np.float32) / 2
    columns[0] = rows[0]
    others = {"M": rng.standard_normal((width, width), np.float32), "I": np.array([3, 0, 0], np.int32)}
    return Case(framework, text, rows, columns, others | {"E": np.array([-1.5, -0.5, 0, 0.5, 2], np.float32)})


def disagreements(case, got, wanted, tolerance, where=True):
    with np.errstate(all="ignore"):
        if wanted.dtype.kind == "f":
            is_same = np.isclose(got, wanted, tolerance, tolerance / 10, equal_nan=True)
        else:
            is_same = got == wanted
    wrong = np.argwhere(~is_same & where)
    return [
        f"{case}: {got[tuple(at)]}, not {wanted[tuple(at)]}, at {case.rows[at[0]]}, {case.columns[at[1]]}"
        for at in wrong[:1]
    ]


def is_defined(case):
    """Where frameworks trap, or differ from the promise on purpose."""
    a, b = widened(case.rows)[:, None], widened(case.columns)[None, :]
    if a.ndim > 2:
        return np.ones((len(a), b.shape[1]), bool)
    defined = np.ones((a.size, b.size), bool)
    if any(word in case.text for word in ("sin(", "cos(", "tan(")):
        defined &= ~(abs(a) > 2**31)  # one step between floats is many turns
    if any(word in case.text for word in ("%", "//", "fmod", 'floor"')) and a.dtype.kind == "f":
        with np.errstate(all="ignore"):
            defined &= ~(abs(a.astype(float) / b) > 2.0**150) | (b == 0)
    return defined


@np.errstate(all="ignore")
def has_exact_quotient(a, b):
    """JAX's slope of a remainder takes 1 / float32(0.1) for 10, where its value takes it for 9."""
    return (np.trunc(a / b) == np.trunc(a.astype(float) / b)) | ~(abs(a / b) < 2**24)


def check(case):
    (value, *slopes), (got, kind) = case.wanted(), case.found()
    defined = is_defined(case)
    if kind is Type.FLOAT and value.dtype == np.float64:  # it was rounded to the score's precision as it was read
        value = stored(value, "float32")
    errors = disagreements(case, got[0], value, 1e-12 if kind is Type.DOUBLE else 3e-5, defined)
    if case.framework == "torch" and TIES_DIFFER and re.search("clamp|clip|fmin|fmax", case.text):
        return errors
    for name, found, slope in zip("ab", got[1:], slopes, strict=False):
        # Past 1e15 a square overflows float32, each formula in its own place.
        operands = np.broadcast_arrays(widened(case.rows)[:, None], widened(case.columns)[None, :])
        is_moderate = np.all([(abs(x) < 1e15) & ((abs(x) > 1e-15) | (x == 0)) for x in operands], 0)
        is_fair = (defined & np.isfinite(value)).reshape(value.shape + (1,) * (slope.ndim - 2)) & is_moderate
        if (case.framework, case.text, name) == ("jax", "a % b", "b"):
            is_fair &= has_exact_quotient(*operands)
        slope = stored(slope, "float32")
        errors += [f"by {name}, {x}" for x in disagreements(case, found, slope, 1e-4, is_fair & np.isfinite(slope))]
    return errors


def sampled(cases, seeds, count):
    """All of them once PROPERTY_SCALE asks for that many."""
    chosen = seeds(count)
    return random.Random(chosen[0]).sample(cases, min(len(chosen), len(cases)))


def scalar_cases(framework):
    return [(framework, kind, text, dtype) for kind, text in SCALARS[framework] for dtype in DTYPES[kind]]


def all_errors(cases):
    errors = []
    for case in cases:
        try:
            errors += check(case)
        except Exception as error:
            errors.append(f"{case}: {error!r}")
    return "\n".join(errors)


@pytest.mark.parametrize(("framework", "count"), [("torch", 150), ("numpy", 100), ("jax", 25)])
def test_operations_on_edge_values(framework, count, seeds):
    assert not (errors := all_errors(scalar_case(*x) for x in sampled(scalar_cases(framework), seeds, count))), errors


@pytest.mark.parametrize(("framework", "count"), [("torch", 40), ("numpy", 30), ("jax", 10)])
def test_operations_on_vectors(framework, count, seeds):
    cases = [(framework, text, seed) for text in VECTORS[framework] for seed in (0, 1)]
    assert not (errors := all_errors(vector_case(*x) for x in sampled(cases, seeds, count))), errors
