"""Time sparse masks on the CPU against what their visible pairs would cost without a mask. Prints Markdown.

    python benchmarks/cpu_sparse.py
    python benchmarks/cpu_sparse.py --seed 7 --draws 3 --save sparse.json

The first rows are fixed, and `--draws` more of each kind take their sizes, densities and shapes from the seed. Building
the mask is inside the time. The unmasked call is timed on a corner of the same arrays, and scaled by the pairs.
"""

import argparse
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
from cpu_peak import machine
from saving import Row, save
from timing import clock_for, print_head, print_row, race

import attnloom
from attnloom import masks

CORNER = 2048  # tokens


class Case(NamedTuple):
    name: str
    tokens: int
    heads: tuple
    dim: int
    mask: Callable
    pairs: float  # that are visible, for one head
    goal: float  # the most that a training step should take, over the visible pairs' share of an unmasked one


def blocks(tokens, heads, dim, size, density):
    visible = torch.rand(heads, tokens // size, tokens // size) < density
    name, pairs = f"{size}-blocks, {density:.0%} visible", visible.sum().item() * size**2 / heads
    return Case(name, tokens, (heads, heads), dim, lambda: masks.blocks(visible, size), pairs, 1.5)


def selected(tokens, groups, dim, count, size):
    lists = torch.rand(1, groups, tokens, tokens // size).topk(count, sorted=False).indices.int()
    name = f"{count} {'keys' if size == 1 else f'blocks of {size}'} for each query"
    return Case(
        name, tokens, (16 * groups, groups), dim, lambda: masks.selected(lists, size), tokens * count * size, 2.5
    )


def grid(shape, kernel, heads, dim):
    name, tokens = f"{' x '.join(map(str, kernel))} on {' x '.join(map(str, shape))}", math.prod(shape)
    return Case(
        name, tokens, (heads, heads), dim, lambda: masks.neighborhood(shape, kernel), tokens * math.prod(kernel), 4
    )


def fixed():
    yield blocks(4096, 4, 64, 32, 1 / 8)
    yield blocks(4096, 4, 128, 32, 1 / 4)
    yield selected(2048, 1, 128, 4, 64)
    yield selected(2048, 1, 64, 256, 1)
    yield grid((96, 96), (9, 9), 4, 64)
    yield grid((8, 32, 40), (3, 7, 7), 4, 64)


def drawn(draw):
    def dim():
        return draw.choice([48, 64, 80, 128])

    yield blocks(draw.randrange(3072, 6145, 64), 3, dim(), draw.choice([32, 32, 64]), draw.uniform(0.05, 0.4))
    size = draw.choice([1, 1, 16, 64])
    yield selected(draw.randrange(1536, 3073, 64), 1, dim(), draw.randint(192, 512) // size, size)
    yield grid((draw.randint(50, 120), draw.randint(50, 120)), (draw.choice([9, 11, 13]),) * 2, 3, dim())
    shape = draw.randint(5, 12), draw.randint(24, 40), draw.randint(24, 45)
    yield grid(shape, (draw.choice([3, 5]), 7, draw.choice([7, 9])), 3, dim())


def passes(q, k, v, mask):
    cotangent = torch.randn_like(q)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    return {
        "forward": lambda: attnloom.attention(q, k, v, mask=mask(), backend="cpu"),
        "training": lambda: torch.autograd.grad(
            attnloom.attention(*leaves, mask=mask(), backend="cpu"), leaves, cotangent
        ),
    }


def measure(case, dtype, arguments):
    q, k, v = (torch.randn(1, case.heads[side], case.tokens, case.dim).to(getattr(torch, dtype)) for side in (0, 1, 1))
    corner, heads = min(CORNER, case.tokens), min(case.heads[0], 2 * arguments.threads)
    plain = (x[:, :1, :corner].repeat(1, heads, 1, 1) for x in (q, k, v))
    ways = {"masked": passes(q, k, v, case.mask), "plain": passes(*plain, lambda: None)}
    runs = {(way, which): run for way, of_way in ways.items() for which, run in of_way.items()}
    for run in runs.values():
        run()
    times = race(runs, arguments.seconds, clock_for(arguments.threads))
    share = case.pairs * case.heads[0] / (corner**2 * heads)
    return [(which, times["masked", which] * 1e3, times["plain", which] * share * 1e3) for which in ways["masked"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=2)
    parser.add_argument("--rows", default="", help="a part of the names of the cases to run")
    parser.add_argument("--dtypes", type=lambda text: text.split(","), default=["float32"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.25, help="spent on each entry")
    parser.add_argument("--save", help="a file for the results")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    torch.set_num_threads(arguments.threads)
    draw, rows = random.Random(arguments.seed), []
    cases = [("fixed", case) for case in fixed()]
    cases += [(f"seed {arguments.seed}", case) for _ in range(arguments.draws) for case in drawn(draw)]
    print(machine(arguments.threads))
    title = "Milliseconds, and their ratio to the visible share of an unmasked call:"
    print_head(title, ["case", "dtype"], ["forward", "ratio", "training", "ratio", "goal"])
    for suite, case in (pair for pair in cases if arguments.rows in pair[1].name):
        name = f"{case.name}; {case.tokens} tokens, {case.heads[0]}/{case.heads[1]} heads, dim {case.dim}"
        for dtype in arguments.dtypes:
            found = measure(case, dtype, arguments)
            rows += [Row(f"{suite}, {dtype}", name, step, ms, "no mask x visible share", x) for step, ms, x in found]
            print_row(name, dtype, *(f"{x:.2f}" for _, ms, plain in found for x in (ms, ms / plain)), case.goal)
    if arguments.save:
        save(arguments.save, machine(arguments.threads), rows)


if __name__ == "__main__":
    main()
