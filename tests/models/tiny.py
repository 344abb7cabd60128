"""Any model type of transformers at a tiny size, with inputs that it takes."""

import contextlib
import copy
import functools
import inspect
import itertools
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

BATCH, LENGTH, VOCABULARY, DEPTH, MOST_PARAMETERS = 2, 12, 128, 2, 4e7
# By the end of a field's name. The first match counts.
SIZES = {
    r"(key_value|kv)_heads?": 2,
    r"(^|_)n?_?heads?|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"head_dim|head_size|d_kv|kv_channels|d_head|lora_rank": 16,
    r"hidden_size|hidden_dim|d_model|n_embd|embed_dim|embedding_(size|dim)|emb_dim|^dim|^width": 64,
    r"projection_dim|output_dim": 64,
    r"intermediate_(size|dim)\w*|ffn_dim|d_ff|n_inner|ffn_hidden_size|mlp_dim|dim_feedforward|^dff|per_layer_input": 32,
    r"experts_per_tok(en)?|top_k_experts|moe_top_?k|moe_k": 2,
    r"n_group|topk_group|shared_experts|first_k_dense_replace": 1,
    r"experts": 4,
    r"sliding_window(_size)?|attention_chunk_size|index_topk|local_attention": 6,
    r"index_block_size|index_topk_blocks|_layer_period": 2,
    r"_layer_offset": 1,
    r"laurel_rank|d_state|state_size|ssm_state_size|chunk_size": 16,
}
UNGROUPED = SIZES | {next(iter(SIZES)): 4}
# For models that split a head of 128 among the axes of an image.
WIDE = {r"(^|_)n?_?heads?|n_head": 2, r"head_dim": 128, r"hidden_size": 256, r"index_topk": 8} | {
    key: size for key, size in SIZES.items() if "heads" not in key
}
# The last resort keeps the widths that depend on each other, and is only shallow.
SHALLOW = {key: size for key, size in SIZES.items() if re.search("intermediate|experts|n_group|window", key)}
# What the sizes above would leave inconsistent, or the default config leaves out, wherever the field occurs.
FIXED = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_ssm": 128,
    "n_groups": 1,
    "num_groups": 1,
    "upsample_groups": 1,
    "n_shared_experts": 1,
    "index_kpool": 2,
    "default_language": "en_XX",
}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
BY_TYPE = {
    "bamba": {"attn_layer_indices": [1]},
    "swin": {"embed_dim": 24, "image_size": 64, "window_size": 2},
    "swinv2": {"embed_dim": 24},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "siglip_text_model": {"projection_size": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "nemotron_h": {"layers_block_type": ["mamba", "attention"]},
    "kolibri1_1": {
        "index_layers": None,
        "kv_source_layers": None,
        "index_num_heads": 2,
        "index_topk": 6,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 1,
        "index_compression": 2,
    },
    "esmc": {"num_key_value_heads": 4, "vocab_size": VOCABULARY},
    "chameleon": {"vocabulary_map": {"<image>": 127}},
    "blip-2": {"image_token_index": 127},
    "glm4v_text": _SECTIONS,
    "glm_ocr_text": _SECTIONS,
    "glm_image_text": _SECTIONS,
    "hunyuan_vl_text": _SECTIONS,
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
}
_DEPTHS = r"num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers|depth"
_DERIVED = "out_features", "out_indices", "stage_names", "qk_head_dim"
_OPTIONAL = (
    "head_dim",
    "num_key_value_heads",
    "moe_topk",
    "n_routed_experts",
    "num_experts_per_tok",
    "prediction_length",
)
_HEADS = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING
_BODIES = modeling_auto.MODEL_MAPPING, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
MODEL_TYPES = sorted({name for mapping in (*_HEADS, *_BODIES) for name in mapping._model_mapping})


def _shrunk(fields, sizes):
    """A config's fields. Of the layers, the first and the first that differs from it are kept."""
    depth = next((x for name, x in fields.items() if re.fullmatch(_DEPTHS, name) and type(x) is int), None)
    per_layer = {name: x for name, x in fields.items() if type(x) is list and len(x) == depth and depth > DEPTH}
    kinds = per_layer.get("layer_types") or per_layer.get("layers_block_type") or [0]
    kept = 0, next((place for place, kind in enumerate(kinds) if kind != kinds[0]), 1)
    kept *= 2 if "num_kv_shared_layers" in fields else 1  # each kind then lends its keys to a later layer
    small, places = {}, range(len(kept))
    for name, value in fields.items():
        if (name in _DERIVED and depth) or (name == "head_dim" and "qk_rope_head_dim" in fields):
            continue
        if value is None and name in _OPTIONAL and sizes is not SHALLOW:
            value = 64
        if type(value) is dict and ("model_type" in value or name == "rope_parameters"):
            value = _shrunk(value, sizes)
        elif name == "per_layer_config" and value:
            value = {str(new): _shrunk(x, sizes) for key, x in value.items() for new in places if kept[new] == int(key)}
        elif name in per_layer:
            value = [value[place] for place in kept]
            value = [min(x, 32) for x in value] if "intermediate" in name else value
        elif name.endswith("mrope_section") and value and sizes in (SIZES, UNGROUPED):
            value = [4, 2, 2]
        elif name == "num_kv_shared_layers":
            value = 2
        elif type(value) is int and value > 0:
            if re.fullmatch(rf"(\w+_)?({_DEPTHS})", name):
                value = min(value, len(kept))
            elif re.search(r"token_(id|index)$", name):
                value = value if value < VOCABULARY else VOCABULARY - 1 - value % 20
            elif "vocab" in name or name == "codebook_size":
                value = min(value, VOCABULARY)
            elif name == "image_size" and sizes is not SHALLOW and type(fields.get("patch_size")) is int:
                value = min(value, 4 * fields["patch_size"])
            else:
                value = min(value, next((size for key, size in sizes.items() if re.search(f"({key})$", name)), value))
        small[name] = value if sizes is SHALLOW else FIXED.get(name, value)
    return small | BY_TYPE.get(fields.get("model_type"), {})


def whole(model_type):
    return transformers.AutoConfig.for_model(model_type).to_dict()


def configs(model_type):
    """The fields of tiny configs, of which the model may take one."""
    return [_shrunk(whole(model_type), sizes) for sizes in (SIZES, UNGROUPED, WIDE, SHALLOW)]


def build(model_type, fields, implementation):
    config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(fields))
    mappings = (*_BODIES[1:], *_HEADS, *_BODIES) if "vision_config" in config.sub_configs else (*_HEADS, *_BODIES)
    mapping = next(x for x in mappings if type(config) in x)
    is_encoder = model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and mapping is _HEADS[1]
    kind = (modeling_auto.MODEL_MAPPING if is_encoder else mapping)[type(config)]
    kind = kind[0] if isinstance(kind, tuple) else kind
    if implementation == "eager":
        with torch.device("meta"):
            if (model := kind._from_config(config, attn_implementation="eager")).num_parameters() > MOST_PARAMETERS:
                raise ValueError(f"It has {max(model.named_parameters(), key=lambda x: x[1].numel())[0]}, too large.")
            if not any(re.search("Attention|Attn", type(x).__name__) for x in model.modules()):
                raise ValueError("It has no attention.")
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation=implementation, dtype=torch.float32).eval()
    with torch.no_grad():  # fresh models attend almost evenly, and some gates start at 0
        for parameter in model.parameters():
            if parameter.is_floating_point():
                fan_in = parameter[0].numel() if parameter.ndim > 1 and len(parameter) else 1
                parameter += min(0.1, 0.8 / max(fan_in, 1) ** 0.5) * torch.randn_like(parameter)
    # Detectors rank their queries by scores that are nearly tied, so float32's rounding changes their order.
    return model.double() if re.search("detr|d_fine|deim|doclayout", model_type) else model


def inputs(model):
    """Sets of arguments that the model may take, the fullest first. Rows are padded on the right."""
    generator, config = torch.Generator().manual_seed(0), model.config
    names = inspect.signature(model.forward).parameters
    ids = torch.randint(3, 100, (BATCH, LENGTH), generator=generator)
    text = {"input_ids": ids, "attention_mask": (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 2]])).long()}
    shapes = [{"input_values": (BATCH, 1920)}, {"input_values": (BATCH, 1, 1920)}, {"past_values": (BATCH, 32, 1)}]
    for part in (parts := [config, *(getattr(config, name) for name in config.sub_configs)]):
        with contextlib.suppress(AttributeError, TypeError):
            side = part.image_size if type(part.image_size) is int else part.image_size[0]
            image = getattr(part, "num_channels", 3), min(side, 128), min(side, 128)
            shapes += [{"pixel_values": (BATCH, *image)}, {"pixel_values": (1, getattr(part, "num_frames", 2), *image)}]
    shapes += [{"pixel_values": (1, 3, side, side)} for side in (64, 224)]
    shapes += [{"pixel_values": (1, 2, 3, 64, 64)}, {"pixel_values_videos": (1, 2, 3, 64, 64)}]
    shapes += [{"input_values": (1, getattr(config, "max_length", 1), 128)}, {"past_values": (BATCH, 64)}]
    shapes += [{"input_features": (1, 40, bins)} for bins in (80, 128, 320)]
    features = "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_dim", "input_feat_size"
    for part, name in itertools.product(parts, features):
        if bins := getattr(part, name, None):
            frames = 2 * getattr(part, "max_source_positions", 20)
            shapes += [{"input_features": (BATCH, 40, bins)}, {"input_features": (1, bins, frames)}]
    normal = functools.partial(torch.randn, generator=generator, dtype=model.dtype)
    media = [{key: normal(x)} for each in shapes for key, x in each.items() if key in names]
    decoder = {"decoder_input_ids": ids[:, :5]} if "decoder_input_ids" in names else {}
    if "input_ids" in names:
        yield from (text | each | decoder for each in [*media, {}])
    for each in media if "input_features_mask" in names else ():
        shape = each.get("input_features", ids).shape
        yield from (each | {"input_features_mask": torch.ones(shape[0], n, dtype=torch.long)} for n in shape[1:])
    if "spatial_shapes" in names:  # patches, padded to one length
        patches = torch.randn(BATCH, LENGTH, 3 * getattr(config, "vision_config", config).patch_size ** 2)
        images = {"pixel_attention_mask": text["attention_mask"], "spatial_shapes": torch.tensor([[3, 4], [2, 5]])}
        yield images | {"pixel_values": patches} | (text if "input_ids" in names else {})
    if "pixel_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(3))[None]
        yield {"pixel_values": torch.rand(1, 18, 3 * config.patch_size**2), "pixel_position_ids": places}
    if "grid_thw" in names:  # two images' patches, end to end
        patch = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        patches, grid = torch.randn(24, patch, generator=generator), torch.tensor([[1, 4, 4], [1, 2, 4]])
        yield {next(iter(names)): patches, "grid_thw": grid}
    for each in media:
        rows = len(next(iter(each.values())))
        yield each | {name: x[:rows] for name, x in decoder.items()}
