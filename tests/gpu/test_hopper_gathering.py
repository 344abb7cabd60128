"""The Hopper kernels that gather keys compile for sm_90 and fit it. Other tests check their values on a card."""

import dataclasses

import pytest
import torch

import attnloom
from attnloom import masks, scores
from attnloom.backends.gpu.chips import KNOWN
from attnloom.backends.gpu.hopper.gathering import HopperGathering
from attnloom.backends.protocol import Given
from tests.gpu.support import intercept

CHIP = KNOWN["sm_90"]
HALF_OF_SHARED_MEMORY = 113 * 1024


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def sizes(launch):
    return {kernel.name: kernel.metadata.shared for kernel in launch.compile()}


def test_latent_decoding_fits():
    pool, table, lengths = zeros(4, 16, 1, 576), torch.zeros(2, 64, dtype=torch.int32), torch.ones(2, dtype=torch.int32)
    arrays = zeros(2, 128, 576), pool, pool[..., :512], table, lengths
    problem = intercept(attnloom.paged_attention, *arrays, mask=masks.sliding_window(100))[1]
    assert sizes(HopperGathering(problem, CHIP).forward())["attention_latent"] <= CHIP.shared_memory


@pytest.mark.long
@pytest.mark.parametrize("step", ["forward", "backward"])
def test_two_programs_for_listed_blocks_share_a_multiprocessor(step):
    lists, kv = torch.zeros(1, 2, 256, 3, dtype=torch.int32), zeros(1, 2, 256, 128)
    options = {"mask": masks.selected(lists, 64) | masks.sliding_window(40), "score": scores.softcap(30.0)}
    problem = intercept(attnloom.attention, zeros(1, 32, 256, 128), kv, kv.clone(), **options)[1]
    kernels = HopperGathering(dataclasses.replace(problem, for_backward=True), CHIP)
    if step == "forward":
        assert sizes(kernels.forward())["attention_gathered"] <= HALF_OF_SHARED_MEMORY
    else:
        assert sizes(kernels.backward(Given(problem.out)))["block_gradients"] <= HALF_OF_SHARED_MEMORY
