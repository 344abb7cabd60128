"""The example generates what transformers does."""

import runpy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"))


def test_continuous_batching_gives_the_greedy_tokens_of_transformers():
    tokenizer = AutoTokenizer.from_pretrained(EXAMPLE["MODEL"])
    model = AutoModelForCausalLM.from_pretrained(EXAMPLE["MODEL"], dtype=torch.float32)
    prompts = [EXAMPLE["as_chat"](tokenizer, prompt) for prompt in EXAMPLE["PROMPTS"][:3]]
    # The first answer ends early, so the third prompt is read into its pages while the second is still decoding.
    got = dict(EXAMPLE["generate"](model, prompts, max_new_tokens=12, max_requests=2))
    assert len(got[0]) < len(got[1])
    for number, prompt in enumerate(prompts):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        assert got[number] == expected[0, len(prompt) :].tolist()
