import numpy as np
import pytest
from stateless_inputs import stored

import oracle
import turboquant_c as tq

ROWS_FOR_THE_BOUND = 64


@pytest.fixture(scope="session")
def narrowest_head(backend):
    """Of attention on codes."""
    return 8 if backend.startswith(("cuda", "hip")) else 1


@pytest.fixture(scope="session")
def check_attention(backend, gpu):
    """Holds attention on k and v, stored in `formats`, to the documented accuracy.

    That bound is a mean over 64 rows, so fewer queries than that are joined by a batch of others.
    """

    def check(q, k, v, formats=("tq3", "tq3"), threads=None, **options):
        (keys, decoded_k), (values, decoded_v) = stored(k, formats[0]), stored(v, formats[1])
        batch = -(-ROWS_FOR_THE_BOUND // int(np.prod(q.shape[:-1])))
        if batch > 1:
            q = np.stack([np.roll(q, shift, axis=-1) for shift in range(batch)])
            keys, values = (repeated(x, batch) for x in (keys, values))
        result = tq.attention(
            q, keys, values, return_lse=True, backend=backend, threads=threads, **options
        )
        # A float format's reference is its own values: rounding to it is not attention's error.
        original = [
            decoded if fmt in oracle.FLOATS else x
            for x, decoded, fmt in zip((k, v), (decoded_k, decoded_v), formats, strict=True)
        ]
        oracle.assert_attention_accurate(
            result, q, original, (decoded_k, decoded_v), half_precision=gpu, **options
        )

    return check


def repeated(x, count):
    if isinstance(x, tq.Quantized):
        return tq.Quantized.from_blocks(repeated(x.blocks, count), x.format, x.dim)
    return np.broadcast_to(x, (count, *x.shape))
