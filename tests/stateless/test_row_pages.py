"""A row page of release 0.1 becomes a page with the same codes."""

import numpy as np
import pytest
from stateless_inputs import BLOCK_FORMATS, gaussian, uneven
from tiled_inputs import as_oracle_page

import oracle
import turboquant_c as tq
from oracle.arithmetic import bf16
from oracle.pages import store_rows

PAGE = tq.PAGE_TOKENS


def row_page(rng, keys, values, dims, conditioned=True, size=1.0):
    data = store_rows(uneven(rng, 1, PAGE, dims[1])[0], values)
    data += store_rows(gaussian(rng, PAGE, dims[0]), keys)
    if conditioned:
        factors = np.float32(size) * np.exp(gaussian(rng, 2, dims[0]))
        data += store_rows(bf16(factors), "bfloat16")
    return oracle.RowPage(data + bytes(-len(data) % 16), keys, values, conditioned, 0.25)


def opened(stored, dims):
    return tq.Page([tq.PageHead(*stored)], *dims)


@pytest.mark.parametrize("keys", BLOCK_FORMATS)
@pytest.mark.parametrize(
    ("dims", "conditioned", "size"),
    [((128, 128), True, 1), ((150, 7), True, 1e-12), ((64, 192), True, 1e12), ((80, 64), False, 1)],
)
def test_a_row_page_keeps_its_codes(rng, keys, dims, conditioned, size):
    values = [*BLOCK_FORMATS, "float16"][BLOCK_FORMATS.index(keys) - 1]
    stored = row_page(rng, keys, values, dims, conditioned, size)
    page, expected = opened(stored, dims), oracle.migrate_row_page(stored, *dims)
    (head,) = page.heads
    actual = as_oracle_page(head, dims[0])
    assert (actual.data, head.conditioned, head.logit_error) == (expected.data, conditioned, 0.25)
    np.testing.assert_array_equal(actual.balance, expected.balance)

    # Only the scales were rounded, by at most 2^-8 of each.
    for now, before in zip(
        tq.decode_tiled(page), oracle.decode_row_page(stored, *dims), strict=True
    ):
        moved, length = (
            np.linalg.norm(x.astype(float), axis=-1) for x in (now[0] - before, before)
        )
        assert (moved <= 2.0**-8 * length.max()).all()


def test_a_head_that_is_rebuilt_from_its_fields_is_not_migrated_again(rng):
    k, v = (gaussian(rng, 1, PAGE, 128) for _ in "kv")
    for page in tq.seal_page(k, v), tq.seal_page(k, v, condition_keys=False):
        assert tq.Page([tq.PageHead(**vars(page.heads[0]))], 128, 128) == page


@pytest.mark.parametrize("factor", [0, -1, np.inf, np.nan, 1e9])
def test_a_balance_that_no_release_made_is_refused(rng, factor):
    stored = row_page(rng, "tq3", "tq3", (64, 64))
    data = stored.data[:-2] + np.array(factor).astype(oracle.FLOATS["bfloat16"]).tobytes()
    with pytest.raises(ValueError, match="balance is out of range"):
        opened(stored._replace(data=data), (64, 64))


def test_a_row_page_of_another_size_is_refused(rng):
    stored = row_page(rng, "tq3", "tq3", (64, 64))
    with pytest.raises(ValueError, match="must hold 7168 bytes, not 7424"):
        opened(stored._replace(conditioned=False), (64, 64))
