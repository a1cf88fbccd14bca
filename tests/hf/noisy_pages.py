"""The error that a format may cause, found with stock attention and without the library."""

import sys
from unittest import mock

import torch
from tiny_models import EARLY, relative_error

from oracle.codec import FORMATS

SINK_TOKENS, PAGE = 4, 128
DRAWS = 4
MARGIN = 1.5  # a cache's error is one more draw; its centring, balance and guard only lower it


def error_of(model, format, inputs, last=0):
    """A limit for the relative error of the `last` logits, or all, with `format` and EARLY.

    Whatever a query would see sealed gets Gaussian noise, of the format's squared error.
    """
    inputs = {"input_ids": inputs} if isinstance(inputs, torch.Tensor) else inputs
    modeling = sys.modules[type(model).__module__]
    stock, deviation = modeling.eager_attention_forward, FORMATS[format].squared_error ** 0.5
    generator = torch.Generator().manual_seed(0)

    def with_noisy_copy(rows):
        noise = torch.randn(rows.shape, generator=generator).to(rows)
        noisy = rows + deviation * rows.square().mean(-1, keepdim=True).sqrt() * noise
        return torch.cat([rows, noisy], dim=2)

    def attend(module, queries, keys, values, mask, *args, **options):
        position = (mask == 0).any(dim=2, keepdim=True).cumsum(dim=3) - 1  # without padding
        page = (position - SINK_TOKENS) // PAGE
        due = SINK_TOKENS + (page + 1) * PAGE + EARLY["hot_window"]
        sealed, hidden = (page >= 0) & (position.mT >= due), torch.finfo(mask.dtype).min
        mask = torch.cat([mask.masked_fill(sealed, hidden), mask.masked_fill(~sealed, hidden)], 3)
        keys, values = with_noisy_copy(keys), with_noisy_copy(values)
        return stock(module, queries, keys, values, mask, *args, **options)

    def logits():
        return model(**inputs, use_cache=False).logits[:, -last:]

    exact = logits()
    with mock.patch.object(modeling, "eager_attention_forward", attend):
        squares = [relative_error(logits(), exact) ** 2 for _ in range(DRAWS)]
    return MARGIN * (sum(squares) / DRAWS) ** 0.5
