"""Every model type that can be built tiny gives "eager"'s outputs, gradients and greedy tokens, or is refused at load.

The default run takes a seeded sample and the types that once failed. `make test-models` takes them all.
"""

import os
import random

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

import attnloom.transformers
from attnloom.transformers.custom import _calls_interface
from tests.models import tiny

KNOWN = ["bridgetower", "deepseek_v32", "gemma4_text", "t5gemma2"]
SAMPLE = sorted({*KNOWN, *random.Random(0).sample(tiny.MODEL_TYPES, 4)} & {*tiny.MODEL_TYPES})
CHOSEN = os.environ.get("MODEL_TYPES", "")

pytestmark = pytest.mark.filterwarnings("ignore")


def outputs_and_gradients(model, inputs):
    torch.manual_seed(0)
    result = model(**inputs)
    leaves = tree_leaves(
        [x for key, x in result.items() if key != "attentions"] if isinstance(result, dict) else result
    )
    outputs = [x.where(x.abs() < 1e9, 0) for x in leaves if torch.is_tensor(x) and x.is_floating_point()]
    if (padding := inputs.get("attention_mask")) is not None:  # where a padding token sees no key, "eager" sees all
        outputs = [x[padding.bool()] if x.shape[:2] == padding.shape else x for x in outputs]
    loss = sum((x * torch.linspace(-1, 1, x.numel()).view(x.shape).sin()).sum() for x in outputs)
    parameters = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True) if loss.requires_grad else [loss]
    return [*outputs, torch.cat([x.flatten() for x in gradients])]


def generated(model, inputs):
    given = {name: x for name, x in inputs.items() if name != "decoder_input_ids"}
    if "attention_mask" in given and not model.config.is_encoder_decoder:
        given["attention_mask"] = given["attention_mask"].flip(1)
    options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "eos_token_id": None}
    result = model.generate(**given, **options, output_logits=True, return_dict_in_generate=True)
    return [result.sequences.float(), *(x.where(x.abs() < 1e9, 0) for x in result.logits)]


def attempt(errors, function, *args):
    try:
        return function(*args)
    except Exception as error:
        errors.append(error)


def reference(model_type):
    """The first config and inputs that "eager" runs, with the model and its results."""
    errors = []
    for fields in attempt(errors, tiny.configs, model_type) or ():
        model = attempt(errors, tiny.build, model_type, fields, "eager")
        for inputs in (model is not None and attempt(errors, list, tiny.inputs(model))) or ():
            expected = attempt(errors, outputs_and_gradients, model, inputs)
            if expected is not None and all(x.isfinite().all() for x in expected):
                return fields, inputs, model, expected
    with torch.device("meta"):  # a refusal needs no inputs
        attempt(errors, tiny.build, model_type, attempt([], tiny.whole, model_type), "attnloom")
    if errors and isinstance(errors[-1], attnloom.UnsupportedError):
        pytest.skip(f"Refused: {str(errors[-1]).split()[0]}")
    assert not errors or "attnloom" not in str(errors[-1])
    return pytest.skip(f"{model_type} was not built tiny: {errors[:1]!r:.150}")


def assert_alike(got, expected):
    for place, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        error = float((ours - theirs).norm() / (theirs.norm() + 1e-6))
        assert error < 2e-3, f"Result {place} of {len(got)} is off by {error:.2g} of its norm."


@pytest.mark.parametrize("model_type", tiny.MODEL_TYPES if CHOSEN == "all" else CHOSEN.split() or SAMPLE)
def test_matches_eager(model_type, monkeypatch):
    if model_type.startswith("timm"):
        pytest.skip("Its attention is timm's.")
    fields, inputs, eager, expected = reference(model_type)
    try:
        model = tiny.build(model_type, fields, "attnloom")
    except attnloom.UnsupportedError as error:
        assert "computes attention by itself" in str(error)
        assert not any(_calls_interface(type(x)) for x in eager.modules()) or eager.config.sub_configs
        pytest.skip(f"Refused: {str(error).split()[0]}")
    calls, interface = [], transformers.AttentionInterface._global_mapping
    monkeypatch.setitem(interface, "attnloom", lambda *x, **y: calls.append(1) or attnloom.transformers.attend(*x, **y))
    assert_alike(outputs_and_gradients(model, inputs), expected)
    if not calls:
        pytest.skip("It has no attention, or none that these inputs reach.")
    if model.can_generate() and (expected := attempt([], generated, eager, inputs)):
        got = generated(model, inputs)
        assert torch.equal(got[0], expected[0])
        assert_alike(got, expected)
