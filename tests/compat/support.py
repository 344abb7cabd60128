"""The reference for replace_sdpa."""

import torch
from torch.nn.functional import scaled_dot_product_attention


class WithArray(torch.overrides.TorchFunctionMode):
    """torch's own SDPA, given a mask as an array, with the ends lined up."""

    def __init__(self, mask):
        super().__init__()
        self.mask, self.calls = mask, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is scaled_dot_product_attention:
            self.calls += 1
            q, k = args[:2] or (kwargs["query"], kwargs["key"])
            rows, columns = (torch.arange(-x.shape[-2], 0, device=q.device) + k.shape[-2] for x in (q, k))
            assert kwargs.get("attn_mask") is None
            kwargs["attn_mask"] = None if self.mask is None else self.mask(0, 0, rows[:, None], columns)
        return function(*args, **kwargs)
