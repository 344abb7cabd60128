"""Properties of the framework-free core, on random expressions."""

from types import SimpleNamespace

import numpy as np
import torch

from attnloom.expr.bounds import Bounds
from attnloom.expr.derivative import read_slopes, score_slope
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.lowering import lower, wide_slots
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE, Op, Type, walk
from attnloom.expr.tracing import Role, trace
from attnloom.expr.variant import ALL_VISIBLE, UNCHANGED, Traced, gather, scalar_node
from attnloom.schedule.tiles import Grid
from tests.oracle import grid
from tests.properties.expressions import ALL_OPERATIONS, OPERATIONS, Sample

LENGTH = 150


def lowered(sample, tree, role=Role.MASK, offsets=(0, 0), float_dtype="float32"):
    traced = trace(sample.function(tree, SimpleNamespace(**sample.arrays), is_traced=True), role)
    parts = (traced, UNCHANGED) if role is Role.MASK else (ALL_VISIBLE, traced)
    variant, scalars, arrays = gather(*parts, ALL_VISIBLE, *(Traced(scalar_node(0, Type.INT), (x,)) for x in offsets))
    evaluator = Evaluator(scalars, [x.detach().numpy() for x in arrays], float_dtype=float_dtype)
    return lower(variant, wide_slots(scalars)), evaluator, arrays


def leaves(q_idx, kv_idx):
    return {BATCH: np.int32(1), HEAD: np.int32(2), Q_INDEX: q_idx[:, None], KV_INDEX: kv_idx[None, :]}


def test_lowering_keeps_the_meaning(seeds):
    for seed in seeds(300):
        sample = Sample(seed, LENGTH)
        tree = sample.grow("b", 4)
        offsets = [sample.random.choice([0, 0, 11, -40, 2**28, 2**33]) for _ in range(2)]
        variant, evaluate, _ = lowered(sample, tree, offsets=offsets)
        got = evaluate([variant.mask], leaves(np.arange(60), np.arange(70)))[0]
        wanted = sample.function(tree, SimpleNamespace(**sample.arrays), is_traced=False)(*grid(2, 3, 60, 70, *offsets))
        assert (got == wanted.expand(2, 3, 60, 70)[1, 2].numpy()).all(), (seed, tree)


def test_bounds_contain_the_values(seeds):
    for seed in seeds(300):
        sample = Sample(seed, LENGTH, ALL_OPERATIONS if seed % 2 else OPERATIONS)
        tree = sample.grow("b", 4)
        variant, evaluate, _ = lowered(sample, tree)
        nodes, bounds = list(walk(variant.mask)), Bounds(variant.mask)
        ends = [end for node in nodes for end in bounds[node]]
        extremes = [node for node in walk(*ends) if node.op in (Op.LOW, Op.HIGH)]
        for _ in range(3):
            known = leaves(
                *(sample.random.randrange(LENGTH) + np.arange(sample.random.choice([1, 2, 5, 32])) for _ in "qk")
            )
            for node, values in zip(extremes, evaluate([node.attr for node in extremes], known), strict=True):
                known[node] = values.min() if node.op is Op.LOW else values.max()
            limits = evaluate(ends, known)
            for node, values, low, high in zip(nodes, evaluate(nodes, known), limits[::2], limits[1::2], strict=True):
                is_unknown = node.type.is_float and np.isnan([low, high]).any()
                assert is_unknown or ((low <= values) & (values <= high)).all(), (seed, tree, node)
                assert node.type is not Type.INT or node.low <= values.min() <= values.max() <= node.high


def test_empty_and_full_are_proofs(seeds):
    for seed in seeds(300):
        sample = Sample(seed, LENGTH, ALL_OPERATIONS if seed % 2 else OPERATIONS)
        tree = sample.grow("b", sample.random.choice([1, 2, 3, 4]))
        variant, evaluate, _ = lowered(sample, tree)
        lengths = sample.random.randint(1, LENGTH), sample.random.randint(1, LENGTH)
        tile = sample.random.choice([(1, 2), (2, 2), (3, 8), (16, 16), (64, 32)])
        schedule = Grid(variant.mask, evaluate, lengths, tile, 1, 2)
        visible = schedule.visible(np.arange(lengths[0])[:, None], np.arange(lengths[1]))
        for tiles in (schedule.visited(scan=False), schedule.scanned(schedule.visited(scan=False))):
            classes = np.zeros(schedule.counts, int)
            classes[tiles.q, tiles.kv] = 1 + tiles.full
            of_pairs = np.kron(classes, np.ones(tile, int))[: lengths[0], : lengths[1]]
            assert not visible[of_pairs == 0].any(), (seed, tree)
            assert visible[of_pairs == 2].all(), (seed, tree)


def test_derivatives_agree_with_autograd(seeds):
    for seed in seeds(150):
        sample = Sample(seed, LENGTH)
        learned = [sample.arrays[name].double().requires_grad_() for name in ("weights", "gain")]
        sample.arrays.update(weights=learned[0], gain=learned[1])
        tree = "fadd", ("argument", "s"), sample.grow("f", 4)
        variant, evaluate, arrays = lowered(sample, tree, Role.SCORE, float_dtype="float64")
        scores = torch.randn(
            12, 14, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
        ).requires_grad_()
        b, h, i, j = (x[-1, -1] for x in grid(2, 3, 12, 14))
        wanted = sample.function(tree, SimpleNamespace(**sample.arrays), is_traced=False)(scores, b, h, i, j)
        slopes = torch.autograd.grad(wanted.sum(), [scores, *learned], materialize_grads=True)
        known = leaves(np.arange(12), np.arange(14)) | {SCORE: scores.detach().numpy()}
        value, slope = evaluate([variant.score, score_slope(variant.score)], known)
        sums = {id(x): np.zeros(x.shape) for x in learned}
        for read in read_slopes(variant.score, tuple(range(len(arrays)))):
            *index, values = (np.broadcast_to(x, (12, 14)) for x in evaluate([*read.load.args, read.slope], known))
            np.add.at(sums[id(arrays[read.load.attr.slot])], tuple(index), values)
        for got, truth in zip([value, slope, *sums.values()], [wanted.detach(), *slopes], strict=True):
            np.testing.assert_allclose(
                np.broadcast_to(got, truth.shape), truth, rtol=1e-7, atol=1e-7, err_msg=str((seed, tree))
            )
