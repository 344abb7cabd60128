"""Random masks and scores. Each is a tree that runs on traced values, and by separate rules on torch tensors."""

import operator
import random
from types import SimpleNamespace

import numpy as np
import torch

import attnloom


def _guarded(operation):
    def apply(a, b):
        safe = torch.where((b == 0) | (b == -1), 1, b)
        return torch.where(b == 0, 0, operation(torch.where(b == -1, -a, a), safe))

    return apply


# name: (result, arguments, on traced values, on tensors if that differs); i, f and b are int, float and bool
OPERATIONS = {
    "add": ("i", "ii", operator.add),
    "sub": ("i", "ii", operator.sub),
    "mul": ("i", "ii", operator.mul),
    "floordiv": ("i", "ii", operator.floordiv, _guarded(operator.floordiv)),
    "mod": ("i", "ii", operator.mod, _guarded(operator.mod)),
    "neg": ("i", "i", operator.neg),
    "abs": ("i", "i", abs),
    "min": ("i", "ii", torch.minimum),
    "max": ("i", "ii", torch.maximum),
    "and": ("i", "ii", operator.and_),
    "or": ("i", "ii", operator.or_),
    "xor": ("i", "ii", operator.xor),
    "invert": ("i", "i", operator.invert),
    "shl": ("i", "ii", lambda a, n: a << (n & 63)),
    "shr": ("i", "ii", lambda a, n: a >> (n & 63)),
    "count": ("i", "b", lambda x: x.long()),
    "pick": ("i", "bii", torch.where),
    "lt": ("b", "ii", operator.lt),
    "le": ("b", "ii", operator.le),
    "gt": ("b", "ii", operator.gt),
    "eq": ("b", "ii", operator.eq),
    "ne": ("b", "ii", operator.ne),
    "both": ("b", "bb", operator.and_),
    "either": ("b", "bb", operator.or_),
    "differ": ("b", "bb", operator.xor),
    "not": ("b", "b", operator.invert),
    "choose": ("b", "bbb", torch.where),
    # These floats are smooth and stay moderate, so that rounding cannot flip a result.
    "float": ("f", "i", lambda x: (x % 23).double() / 8),
    "fadd": ("f", "ff", operator.add),
    "fsub": ("f", "ff", operator.sub),
    "fmul": ("f", "ff", lambda a, b: a * torch.tanh(b)),
    "fdiv": ("f", "ff", lambda a, b: a / (1 + b * b)),
    "fmax": ("f", "ff", lambda a, b: torch.maximum(a, b + 0.123)),
    "fpick": ("f", "bff", torch.where),
    "exp": ("f", "f", lambda x: torch.exp(-x * x)),
    "log": ("f", "f", lambda x: torch.log(1 + x * x)),
    "sqrt": ("f", "f", lambda x: torch.sqrt(1 + x * x)),
    "pow": ("f", "ff", lambda a, b: (2 + torch.sin(a)) ** torch.cos(b)),
    **{f.__name__: ("f", "f", f) for f in (torch.sigmoid, torch.erf, torch.sin, torch.nn.functional.gelu)},
    "softplus": ("f", "f", lambda x: torch.nn.functional.softplus(x, threshold=50)),
}
# For bounds alone, which must be sound on infinities and NaN too.
WILD_FLOATS = {
    "wild": ("w", "i", lambda x: x.float()),
    "wlt": ("b", "ww", operator.lt),
    "wle": ("b", "ww", operator.le),
    "weq": ("b", "ww", operator.eq),
    "wint": ("i", "w", lambda x: x.long()),
    "wpick": ("w", "bww", torch.where),
    **{
        f"w{f.__name__}": ("w", "ww", f)
        for f in (operator.add, operator.sub, operator.mul, operator.truediv, torch.minimum)
    },
    **{f"w{f.__name__}": ("w", "w", f) for f in (abs, operator.neg, torch.sqrt, torch.floor, torch.exp)},
}
ALL_OPERATIONS = OPERATIONS | WILD_FLOATS
NUMBERS = [0, 1, -1, 2, 3, -5, 7, 16, 37, 64, 100, 129, 2**28, -(2**28), 2**31, 2**40 + 1, 2**63 - 1, -(2**63)]
WILD_NUMBERS = [0.0, 0.5, -1.0, 33.3, 1e30, -3e38, float("inf"), float("nan")]


class Sample:
    """The arrays, and the trees grown over them, for one seed."""

    def __init__(self, seed, length, operations=OPERATIONS):
        self.random, self.operations = random.Random(seed), operations
        rng = np.random.default_rng(seed)
        runs = (rng.random(length) < 0.05).cumsum()
        arrays = {
            "ids": rng.permutation(length + 1)[runs] - 3,
            "sorted": runs.astype(np.int32),
            "bytes": rng.integers(0, 256, (3, 17), np.uint8),
            "huge": rng.choice(NUMBERS, 5),
            "flags": rng.random((9, 6)) < 0.5,
            "weights": rng.standard_normal(13).astype(np.float32),
            "gain": rng.standard_normal((2, 5)).astype(np.float32),
        }
        self.arrays = {name: torch.from_numpy(x) for name, x in arrays.items()}

    def grow(self, kind, depth):
        choose = self.random.choice
        if kind == "b" and depth <= 1:
            return choose(["lt", "le", "eq"]), self._one_sided("i"), self._one_sided("j")
        if depth <= 0 or self.random.random() < 0.1:
            return self._leaf(kind)
        if kind != "w" and self.random.random() < 0.15:
            name = choose({"i": ["ids", "sorted", "bytes", "huge"], "b": ["flags"], "f": ["weights", "gain"]}[kind])
            return "read", name, *(self.grow("i", depth - 1) for _ in self.arrays[name].shape)
        name = choose([name for name, (result, *_) in self.operations.items() if result == kind])
        return name, *(self.grow(argument, depth - 1) for argument in self.operations[name][1])

    def _number(self):
        return "number", self.random.choice(NUMBERS[:12] if self.random.random() < 0.9 else NUMBERS)

    def _one_sided(self, side):
        token = ("argument", side)
        return self.random.choice(
            [
                token,
                ("read", "ids", token),
                ("read", "sorted", token),
                (self.random.choice(["add", "floordiv", "mod"]), token, self._number()),
            ]
        )

    def _leaf(self, kind):
        if kind == "i":
            distance = ("sub", ("argument", "i"), ("argument", "j"))
            return self.random.choice(
                [self._number(), distance, *map(self._one_sided, "ijij"), ("argument", self.random.choice("bh"))]
            )
        if kind == "w":
            return self.random.choice([("number", self.random.choice(WILD_NUMBERS)), ("wild", self._leaf("i"))])
        return ("argument", "s") if kind == "f" else self.grow("b", 1)

    def function(self, tree, arrays, is_traced):
        """A mask, or with five arguments a score."""

        def value(node, at):
            name, *parts = node
            if name == "argument":
                return getattr(at, parts[0])
            if name == "number":  # as a value of the same kind as the others
                return torch.full_like(at.b, parts[0], dtype=torch.float32 if isinstance(parts[0], float) else None)
            if name == "read":
                return read(getattr(arrays, parts[0]), [value(part, at) for part in parts[1:]])
            return ALL_OPERATIONS[name][2 if is_traced else -1](*(value(part, at) for part in parts))

        def read(array, index):
            if is_traced:
                entry = attnloom.table(array)[tuple(i + 0 for i in index)]  # a bare index would be checked, not clamped
            else:
                sizes = zip(index, array.shape, strict=True)
                entry = array[tuple(torch.where(i < 0, i + n, i).clamp(0, n - 1) for i, n in sizes)]
            return entry if array.dtype is torch.bool or array.is_floating_point() else entry.long()

        return lambda *args: value(tree, SimpleNamespace(**dict(zip("sbhij"[-len(args) :], args, strict=True))))
