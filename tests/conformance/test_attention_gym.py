"""The masks and scores of the attn-gym package, unmodified, against their dense evaluation."""

import pytest
import torch
from attn_gym import masks as gym
from attn_gym import mods
from torch.nn.attention.flex_attention import create_mask

from tests.conformance.cases import F32, Case
from tests.conformance.targets import TORCH_TARGETS, sampled
from tests.conformance.test_cases import check, run

LENGTH = 256


def captures(case):
    return {
        "offsets": torch.tensor([0, 40, 41, 170, LENGTH]),
        "prefixes": torch.tensor([0, 0, 2, 2]),
        "intervals": torch.tensor([[0, 90], [90, 200], [30, 31], [200, 256]]),
        "is_global": torch.rand(LENGTH) < 0.01,
        "ancestors": (torch.rand(LENGTH, LENGTH) < 0.3).tril(),
        "top_tiles": torch.randint(8, (1, 2, 8, 3)),
        "tile_sizes": torch.randint(20, 33, (8,)),
    }


MASKS = {
    "causal": lambda a: gym.causal_mask,
    "sliding-window": lambda a: gym.generate_sliding_window(50),
    "dilated": lambda a: gym.generate_dilated_sliding_window(60, 4),
    "global-window": lambda a: gym.generate_global_sliding_window(20, a.is_global),
    "prefix-lm": lambda a: gym.generate_prefix_lm_mask(70),
    "batchify": lambda a: gym.batchify_mask_mod(gym.causal_mask, 100),
    "block-diffusion": lambda a: gym.generate_block_diffusion_mask(LENGTH // 2, 4),
    "documents": lambda a: gym.generate_doc_mask_mod(gym.generate_prefix_lm_mask(9), a.offsets),
    "packed-causal": lambda a: gym.generate_packed_causal_doc_mask_mod(a.offsets),
    "shared-prefix": lambda a: gym.generate_shared_prefix_mask_mod(a.offsets, a.prefixes),
    "flamingo": lambda a: gym.generate_vision_cross_attention_mask_mod(a.intervals, 64),
    "jetspec-tree": lambda a: gym.generate_jetspec_tree_causal_mask_mod(30, a.ancestors),
    "jetspec-training": lambda a: gym.generate_jetspec_training_mask_mod(30, 16),
    "natten": lambda a: gym.generate_natten(16, 16, 5, 5),
    "tiled-natten": lambda a: gym.generate_tiled_natten(16, 16, 5, 5, 4, 4),
    "morton-natten": lambda a: gym.generate_morton_natten(16, 16, 5, 5),
    "sta-2d": lambda a: gym.generate_sta_mask_mod_2d((12, 20), (4, 12), (4, 4), 10),
    "sta-3d": lambda a: gym.generate_sta_mask_mod_3d((6, 6, 6), (2, 6, 4), (2, 2, 2), 30),
    "svg-spatial": lambda a: gym.generate_spatial_head_mask_mod(16, 6, 40, 1, True, 8),
    "svg-temporal": lambda a: gym.generate_temporal_head_mask_mod(16, 6, 40, 1),
    "vsa": lambda a: gym.generate_vsa_mask_mod(a.top_tiles, 32, a.tile_sizes),
}


def mask_case(name, make):
    def reference(a):
        visible = create_mask(make(a), 1, 2, LENGTH, LENGTH, "cpu")
        return {"mask": lambda *_: visible}

    return Case(name, lambda a, xp: {"mask": make(a)}, reference, captures, (LENGTH, LENGTH), batches=(1, 1))


def score_case(name, make, captures=lambda case: {}, reference=None):
    def options(make):
        return lambda a, xp=None: {"score": make(a)}

    dtype = F32 if name in ("sandwich", "activation") else torch.bfloat16
    shape = {"lengths": (70, 70), "batches": (1, 1), "dtype": dtype}
    return Case(name, options(make), options(reference or make), captures, is_required=False, **shape)


CASES = [
    *(mask_case(name, make) for name, make in MASKS.items()),
    score_case("alibi", lambda a: mods.generate_alibi_bias(2)),
    score_case("softcap", lambda a: mods.generate_tanh_softcap(3)),
    score_case("softcap-approx", lambda a: mods.generate_tanh_softcap(3, approx=True)),
    score_case("activation", lambda a: mods.generate_activation_score_mod()),
    score_case("sandwich", lambda a: mods.generate_sandwich_bias(2, 70, 16, a.q.device)),
    score_case(
        "graphormer-spatial",
        lambda a: mods.generate_graphormer_spatial_bias(a.bias, a.distances),
        lambda case: {"bias": torch.randn(2, 6), "distances": torch.randint(6, (1, 70, 70), dtype=torch.int32)},
    ),
    score_case(
        "graphormer-edges",
        lambda a: mods.generate_graphormer_edge_bias(a.bias, a.kinds, a.steps),
        lambda case: {
            "bias": torch.randn(2, 2, 5),
            "kinds": torch.randint(5, (1, 70, 70, 2)),
            "steps": torch.randint(3, (1, 70, 70)),
        },
    ),
    score_case(
        "latent-rope",
        lambda a: mods.generate_mla_rope_score_mod(a.q_rope, a.k_rope, 2, 0.3),
        lambda case: {"q_rope": torch.randn(1, 2, 70, 4), "k_rope": torch.randn(1, 1, 70, 4)},
        lambda a: lambda s, *_: s + 0.3 * a.q_rope @ a.k_rope.mT,
    ),
]


@pytest.mark.parametrize("torch_target", sampled(TORCH_TARGETS, {"cpu": 0.4, "triton": 0.25}), indirect=True)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_runs_unmodified(torch_target, case):
    check(case, run(torch_target, case))
