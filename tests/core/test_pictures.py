import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import attnloom
from attnloom import masks, scores

matplotlib.use("agg")


def test_tiles_are_empty_partial_or_full():
    assert str(masks.causal().draw(384, 384, tile=128)).splitlines() == [
        "+ . .",
        "# + .",
        "# # +",
        "128 x 128 pairs each: . empty  - + * partial  # full",
    ]


def test_a_thin_band_shows_at_a_million_tokens():
    *rows, key = str(masks.sliding_window(8).draw(10**6, 10**6)).splitlines()
    assert key.startswith("25000 x 25000")
    assert [row.split()[i] != "." for i, row in enumerate(rows)] == [True] * 40
    assert sum(row.count(".") for row in rows) == 40 * 40 - 79


def test_a_picture_is_of_one_entry_and_head():
    assert str(masks.Mask(lambda b, h, i, j: j == b + h + i).draw(1, 5, b=1, h=2, q_offset=1)) == ". . . . #"


def test_scores_show_numbers_when_short_and_levels_when_long():
    assert str(scores.softcap(1.0).draw(1, 2, score=9)) == "1 1"
    *rows, key = str(scores.alibi([1.0]).draw(1000, 1000)).splitlines()
    assert (rows[0][0], rows[0][-1], key) == ("9", "0", "25 x 25 pairs each: 0 is -975, 9 is 0, . is not finite")


def test_notebooks_get_a_png():
    pixels = pyplot.imread(io.BytesIO(masks.causal().draw(16, 16)._repr_png_()))
    assert pixels.shape == (384, 384, 3)
    assert pixels[370, 10].sum() < 1.5 < 2.8 < pixels[10, 370].sum()


@pytest.mark.parametrize("variant", [masks.causal(), scores.alibi([0.5])], ids=repr)
def test_plot(variant):
    axes = variant.plot(5000, 3000)
    assert (axes.get_title(), axes.get_xlim()[1], axes.get_ylim()[0]) == (repr(variant), 2999.5, 4999.5)
    pyplot.close(axes.figure)


@pytest.mark.parametrize("column", [0, 5000, 7001, 32767])
def test_a_single_column_of_32k_shows_on_small_axes(column):
    axes = masks.Mask(lambda b, h, i, j: j == column).plot(2**15, 2**15, ax=pyplot.subplots(figsize=(1.5, 1.5))[1])
    axes.figure.canvas.draw()
    pixels = np.asarray(axes.figure.canvas.buffer_rgba()).astype(int)
    x, y = axes.transData.transform((column, 30000)).astype(int)
    red, _, blue, _ = pixels[-y, x - 2 : x + 3].T
    assert (red - blue).max() > 50
    pyplot.close(axes.figure)


def test_a_column_shows_among_cells_that_bounds_cannot_decide():
    rows = str(masks.Mask(lambda b, h, i, j: (j == 7001) | (i ^ j == 0)).draw(12000, 12000)).splitlines()
    assert [place for place, mark in enumerate(rows[5].split()) if mark != "."] == [5, 7001 // 300]


def test_an_empty_picture_is_refused():
    with pytest.raises(ValueError, match="q_len must be finite and above 0"):
        masks.causal().draw(0, 4)


def test_explain_reads_like_a_plan():
    q = np.zeros((2, 4, 2048, 64), np.float32)
    scattered = attnloom.table(np.arange(4096) % 1024 < 8)
    plan = attnloom.explain(q, q, q, mask=masks.causal() & (lambda b, h, i, j: scattered[i - j]))
    assert plan.backend == "cpu"
    assert plan.refusals["portable"] == "cpu is faster"
    assert plan.tiles.needed == plan.tiles.visited < plan.tiles.undecided < plan.tiles.total
    assert list(plan.loose) == ["array0[q - kv]"]
    for line in ("not hopper: it does not run on cpu devices", "bounds cannot see that `array0[q - kv]` hides"):
        assert line in str(plan)
    assert "array0[" in attnloom.explain(q, q, q, mask=lambda b, h, i, j: scattered[j], backend="portable").code


def test_explain_counts_each_request_of_a_paged_call():
    q, pages = np.zeros((6, 4, 16), np.float32), np.zeros((40, 64, 2, 16), np.int8)
    table, kv_lengths, q_lengths = np.arange(40).reshape(4, 10), np.array([600, 0, 30, 640]), np.array([1, 0, 3, 1])
    cache = {"page_table": table, "kv_lengths": kv_lengths, "q_lengths": q_lengths}
    plan = attnloom.explain(q, pages, pages, **cache, mask=masks.sliding_window(100))
    assert str(plan).startswith(
        "paged_attention on cpu, float32: 4 requests, heads 4/2, 6 queries, 40 pages of 64 int8"
    )
    assert (plan.backend, plan.tile[1], plan.pairs.visible) == ("cpu", 128, 4 * (100 + 28 + 29 + 30 + 100))
    assert (plan.tiles.total, plan.tiles.visited) == (4 * (5 + 1 + 5), 4 * (2 + 1 + 1))
    assert "kv_lengths[b] - q_lengths[b]" in str(plan)
    by_head = attnloom.explain(q, pages, pages, **cache, mask=lambda b, h, i, j: j < h + b)
    assert by_head.pairs.visible == 6 + 3 * (6 + 8) + (6 + 12)
    assert "0 visible" in str(attnloom.explain(q, pages, pages, **cache | {"kv_lengths": 0 * kv_lengths}, mask=None))
    with pytest.raises(ValueError, match=r"kv_lengths\[3\] is 641"):
        attnloom.explain(q, pages, pages, **cache | {"kv_lengths": kv_lengths + 1}, mask=None)
    with pytest.raises(TypeError, match="page_table"):
        attnloom.explain(q, pages, pages, kv_lengths=kv_lengths, mask=None)
