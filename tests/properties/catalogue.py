"""Every operation, as an expression in `a`, `b` and `c`, and the values to try it on.

`xp` is torch, NumPy or jax.numpy. In VECTORS the operands have one axis, and `n` is an integer within it.
"""

import math

import numpy as np

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, 2.5, -3.5, 0.1, 6.0, 10.0, 1e-3, -20.0, 37.25, 1000.0, 1e30]
FLOATS += [-1e30, 1e-30, math.inf, -math.inf, math.nan]
INTEGERS = [0, 1, -1, 2, -2, 3, 5, -7, 8, 10, 31, 63, 64, 100, 127, -128, 255, 1000, 32767, 2**24 + 1, 2**31 - 1]
INTEGERS += [-(2**31), 2**40 + 1, -(2**62)]
FLOAT_DTYPES = ["float32", "float64", "bfloat16", "float16"]
INTEGER_DTYPES = ["int64", "int32", "int16", "int8", "uint8", "uint16", "uint32"]


def _each(form, names):
    return [form.format(name) for name in names.split()]


_SMOOTH = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh"
_EVERYWHERE = {
    "number": [
        *_each("a {} b", "+ - * / // % < <= > >= == !="),
        *(
            "-a",
            "abs(a)",
            "a ** 2",
            "a ** 3",
            "a ** -1.0",
            "a ** 0.5",
            "2.0 ** a",
            "a * 0.1",
            "7 - a",
            "a % 3",
            "a // -3",
        ),
        *_each("xp.{}(a, b)", "minimum maximum fmod logical_and logical_or logical_xor fmin fmax"),
        *_each("xp.{}(a)", "sign square logical_not floor ceil trunc isnan isinf isfinite signbit"),
        *("xp.where(a < b, a, b)", "xp.clip(a, -1, 3)", "xp.clip(a, b, None)"),
    ],
    "float": [
        *_each("xp.{}(a)", _SMOOTH + " arctanh round reciprocal deg2rad rad2deg isposinf isneginf"),
        *_each("xp.{}(a, b)", "arctan2 hypot logaddexp logaddexp2 copysign isclose heaviside"),
        "a ** b",
        "xp.sinc(xp.clip(a, -9, 9) + 0.25)",
    ],
    "integer": [
        *_each("a {} b", "& | ^"),
        "a << (b & 15)",
        "a >> (b & 15)",
        "a ** (b & 3)",
        "a / 2",
        "xp.exp2(a & 63)",
    ],
}
_TORCH = {
    "number": [
        *_each('torch.div(a, b, rounding_mode="{}")', "floor trunc"),
        *(
            "torch.add(a, b, alpha=3)",
            "torch.rsub(a, b)",
            "torch.max(a, b)",
            "a.min(b)",
            "F.relu(a)",
            "a.clamp(b, b + 2)",
        ),
        *(
            "a.masked_fill(b > 1, 5)",
            "a.clamp_min(0)",
            "a.clamp_max(b)",
            "a.where(b > 0, 1)",
            "torch.addcmul(a, b, b.sign())",
        ),
        *("(a + 0).clamp_(min=1)", "a.new_tensor(b)", "torch.tensor(a) + torch.as_tensor(b)", "torch.full_like(a, 3)"),
    ],
    "float": [
        *_each("torch.{}(a)", "nan_to_num sigmoid erf erfc rsqrt frac lgamma logit sgn erfinv digamma"),
        *_each("F.{}(a)", "silu gelu softplus logsigmoid leaky_relu elu selu celu hardtanh relu6 softsign mish"),
        *_each("F.{}(a)", "hardsigmoid hardswish hardshrink softshrink"),
        *_each("torch.special.{}(a)", "ndtr expit entr erfcx ndtri log_ndtr"),
        *('F.gelu(a, approximate="tanh")', "F.softplus(a, 0.5, 3)", "F.leaky_relu(a, 0.2)", "F.threshold(a, 1, -4)"),
        *("torch.lerp(a, b, 0.25)", "torch.xlogy(a, b)", "torch.round(a, decimals=1)", "torch.sqrt(F.relu(a))"),
        *("a * b.detach()", "torch.addcdiv(a, b, b * b + 1)", "F.huber_loss(a, b, reduction='none')"),
    ],
    "integer": ["torch.gcd(a, b)", "(10.0 ** (a & 7)).long()", "torch.log2(a).floor()", "torch.log10(a).floor()"],
}
_NUMPY = {"number": ["np.select([a > 1, b > 1], [a, b], 7)"], "float": ["np.cbrt(a)", "np.rint(a)"], "integer": []}
_JAX = {
    "number": ["xp.select([a > 1, b > 1], [a, b], 7)", "lax.clamp(a * 0 - 1, a, a * 0 + 3)", "xp.abs(a)"],
    "float": [
        *_each("jax.nn.{}(a)", "sigmoid relu relu6 silu gelu softplus log_sigmoid leaky_relu elu selu celu hard_tanh"),
        *_each("jax.nn.{}(a)", "hard_sigmoid hard_swish soft_sign mish squareplus"),
        *_each("jax.scipy.special.{}(a)", "erf erfc erfinv gammaln logit"),
        *("xp.cbrt(a)", "lax.rsqrt(a)", "lax.round(a)", "a * lax.stop_gradient(b)", "xp.sqrt(jax.nn.relu(a))"),
        *("jax.nn.gelu(a, approximate=False)", "jax.scipy.special.xlogy(a, b)"),
    ],
    "integer": ["lax.div(a, xp.where(b == 0, 1, b))", "xp.bitwise_count(a)", "lax.clz(a.astype(xp.int16))"],
}
SCALARS = {
    name: [(kind, text) for kind in own for text in _EVERYWHERE[kind] + own[kind]]
    for name, own in {"torch": _TORCH, "numpy": _NUMPY, "jax": _JAX}.items()
}

_VECTORS = [
    *_each("(a * b).{}()", "sum prod min max mean var std argmin argmax"),
    *("(a > b).any()", "(a > -1).all(-1)", "xp.count_nonzero(a > b)", "a @ b", "xp.dot(a, b)", "xp.amax(a - b, -1)"),
    *("xp.cumsum(a * b, 0)[n]", "xp.cumprod(a, 0)[2]", "xp.linalg.norm(a - b)", "xp.linalg.norm(a - b, 1)"),
    *('xp.einsum("i,ij,j", a, M, b)', "a @ M @ b", "(M.T @ a)[n]", "xp.outer(a, b)[n, 1]", "(a[:, None] * b).max()"),
    *("a[n][None].squeeze()", "a.reshape(2, -1)[1, n % 2]", "(a * b).reshape(-1, 2).T[0].sum()", "(a + b)[n - 3]"),
    *("a[1:3].sum() * b[::2][-1]", "xp.stack([a, b])[n % 2, n]", "xp.concatenate([a, b])[2 * n]", "xp.diff(a * b)[1]"),
    *("xp.isin(n, I)", "xp.isin(I, xp.stack([n, n + 1])).sum()", "xp.searchsorted(E, a[0])", "(a - b)[I].sum()"),
    *('xp.searchsorted(E, a * b, side="right").sum()', "xp.argsort(a - b, stable=True)[n]", "xp.flip(a * b, (0,))[n]"),
    *("((a - a.mean()) * b).sum()", "sum(x * y for x, y in zip(a, b))", "len(a) * a[-1]", "M[n, I].sum()"),
]
VECTORS = {
    "torch": [
        *_VECTORS,
        *("(a @ M)[n] * b[0]", "F.linear(a - b, M).relu_()[n]", "F.bilinear(a, b, M[None])[0]", "torch.equal(a, b)"),
        *("a.scatter(0, n[None], b[:1]) @ b", "a.scatter_add(0, I.long(), b[:3])[n]", "a.index_fill(0, n, 2) @ b"),
        *("a.index_add(0, I, b[:3])[n]", "a.slice_scatter(b[:2], 0, 1, 3) @ b", "(a * b).unfold(0, 3, 1)[1, n % 3]"),
        *("(a * b).logcumsumexp(0)[n]", "(a * b + M[0]).kthvalue(2)[0]", "torch.det(M[:3, :3] + a[:3] * b[1])"),
        *("torch.linspace(a[0], b[0], 1)[0]", "torch.linspace(a[0], b[0], 4)[n]", "(a * b + M[0]).quantile(0.3)"),
        *("(a * b).max(-1).values", "torch.min(a * b, 0)[1]", "a.gather(0, n[None])[0] * b.index_select(0, I).sum()"),
        *("(a - b).norm()", "torch.norm(a - b, p=3)", "F.cosine_similarity(a, b, dim=0)", "F.normalize(a, dim=0) @ b"),
        *("torch.dist(a, b)", "torch.cdist(a[None], b[None])[0, 0]", "F.pairwise_distance(a, b)", "F.mse_loss(a, b)"),
        *("F.linear(F.gelu(F.linear(a - b, M, a)), M[:1]).squeeze(-1)", "F.layer_norm(a * b, a.shape, b, a)[n]"),
        *("F.rms_norm(a * b, a.shape)[1]", "a.softmax(0) @ b", "F.log_softmax(a * b, -1)[n]", "(a * b).logsumexp(0)"),
        *("torch.bucketize(a[1] * b[0], E)", "torch.bucketize(a, E, right=True)[n]", "(a - b).sort().values[n]"),
        *(
            "(a - b + M[0]).topk(2).values.sum()",
            "torch.roll(a, 1) @ b",
            "torch.cat([a, b]).chunk(2)[1][n]",
            "a.unbind()[1]",
        ),
        *("F.one_hot(n, len(a)).to(a.dtype) @ b", "torch.tensor([n, 2 * n]).sum()", "F.pad(a * b, (1, 2))[n]"),
        *("(M * a).diagonal()[n]", "torch.tril(M * a).sum()", "a.repeat(2)[n + 3] * b.expand(3, -1)[2, n]"),
        *(
            "a.view(2, -1).t().flatten()[n]",
            "torch.take(a * b, n)",
            "torch.linalg.vecdot(a, b)",
            "a.unsqueeze(0).size(1)",
        ),
        *(
            "torch.linalg.cross(a[:3], b[:3])[1]",
            "F.glu(a * b)[1]",
            "(a * b).nansum()",
            "(a * b).cummax(0)[0][n]",
            "(a * b + M[0]).median()",
            "torch.trace(M * a)",
        ),
    ],
    "numpy": [
        *_VECTORS,
        *("np.sort(a - b)[n]", "np.digitize(a[0], E)", "np.digitize(a[0], E[::-1], True)", "np.interp(a[0], E, E * E)"),
        *(
            "np.take_along_axis(a * b, n[None], 0)[0]",
            "np.expand_dims(a, 0).swapaxes(0, 1)[n, 0]",
            "np.isin(n, [1, 3])",
        ),
        *("np.add.reduce(a * b)", "np.inner(a, b)", "np.take(a * b, n)", "(a * b).max(axis=-1, keepdims=True)[0]"),
    ],
    "jax": [
        *_VECTORS,
        *("xp.sort(a - b)[n]", "xp.digitize(a[0], E)", "xp.interp(a[0], E, E * E)", "jax.nn.softmax(a * b)[n]"),
        *(
            "jax.nn.logsumexp(a * b)",
            "jax.nn.one_hot(n, len(a)) @ b",
            "lax.top_k(a - b, 2)[0].sum()",
            "xp.roll(a, 1) @ b",
        ),
        *(
            "xp.pad(a * b, (1, 2))[n]",
            "xp.split(a * b, 2)[1][1]",
            "xp.tile(a, 2)[n + 3]",
            "xp.take_along_axis(a, n[None], 0)[0]",
        ),
        *(
            "lax.fori_loop(0, 3, lambda i, x: x * a[i] + b[i], a[0])",
            "lax.cummax(a * b + M[0])[n]",
            "(a * b).at[n].set(2.0).sum()",
        ),
        *("a.at[I].add(b[:3])[n]", "a.at[n + 2].multiply(b[0]) @ b", "a.at[I[:2] + n].set(b[:2]) @ b"),
        *("lax.cumlogsumexp(a * b)[n]", "xp.bincount(I + n, length=5)[n]", "(M * a).at[n, 1:3].max(b[0]).sum()"),
        *("jax.nn.standardize(a * b)[n]", "xp.tril(M * a).sum()", "lax.dynamic_slice(a * b, (n,), (2,)).sum()"),
    ],
}


def edge_values(dtype):
    """As the widest array of their kind, with only values that the dtype holds."""
    if dtype == "bool":
        return np.arange(len(FLOATS)) % 3 == 0
    if "float" in dtype:
        return np.array(FLOATS)
    return np.array(INTEGERS).astype(dtype).astype(np.int64)
