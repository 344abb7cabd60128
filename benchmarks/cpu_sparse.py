"""Time sparse masks on the CPU against what their visible pairs would cost without a mask. Prints Markdown.

    python benchmarks/cpu_sparse.py
    python benchmarks/cpu_sparse.py --seed 7 --draws 3 --json sparse.json

The first rows are fixed, and `--draws` more of each kind take their sizes, densities and shapes from the seed. Building
the mask is inside the time. The unmasked call is timed on a corner of the same arrays, and scaled by the pairs.
"""

import argparse
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from timing import clock_for, print_head, print_row, race

import attnloom
from attnloom import masks
from attnloom.backends.cpu import target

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
    row = {
        "case": case.name,
        "tokens": case.tokens,
        "heads": case.heads,
        "dim": case.dim,
        "dtype": dtype,
        "goal": case.goal,
    }
    for which in ways["masked"]:
        took = times["masked", which]
        row |= {f"{which}_ms": took * 1e3, f"{which}_ratio": took / (times["plain", which] * share)}
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=2)
    parser.add_argument("--rows", default="", help="a part of the names of the cases to run")
    parser.add_argument("--dtypes", type=lambda text: text.split(","), default=["float32"])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.25, help="spent on each entry")
    parser.add_argument("--json", type=Path, help="a file to save the rows in")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    torch.set_num_threads(arguments.threads)
    draw, rows = random.Random(arguments.seed), []
    cases = [*fixed(), *(case for _ in range(arguments.draws) for case in drawn(draw))]
    print(f"Target {target.chosen().name}, {arguments.threads} thread(s), torch {torch.__version__}.")
    title = "Milliseconds, and their ratio to the visible share of an unmasked call:"
    print_head(title, ["case", "tokens, heads, dim", "dtype"], ["forward", "ratio", "training", "ratio", "goal"])
    for case in (case for case in cases if arguments.rows in case.name):
        for dtype in arguments.dtypes:
            rows.append(row := measure(case, dtype, arguments))
            figures = (f"{row[f'{which}_{unit}']:.2f}" for which in ("forward", "training") for unit in ("ms", "ratio"))
            print_row(
                case.name, f"{case.tokens}, {case.heads[0]}/{case.heads[1]}, {case.dim}", dtype, *figures, case.goal
            )
    if arguments.json:
        about = {"target": target.chosen().name, "threads": arguments.threads, "seed": arguments.seed}
        arguments.json.write_text(json.dumps(about | {"rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
