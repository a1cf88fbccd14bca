"""Run once with commit 21a72d3, the last to write row pages. Its output is never made again."""

import pickle
from pathlib import Path

import numpy as np

import turboquant_c as tq

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 1, 265, 16), np.float32)
k += 5 * rng.standard_normal(16, np.float32)
head = tq.HeadProfile("tq2", "tq5", (1.0, 2.0) * 8)
kinds = {
    "conditioned qjl": {"keys": "tq3_qjl"},
    "qjl values": {"values": "tq3_qjl", "max_logit_error": None},
    "classic": {"keys": "tq3_qjl", "condition_keys": False, "sink_tokens": 0},
    "plain": {"condition_keys": False, "rotation": "dense"},
    "profile": {"profile": tq.LayerProfile((head,), 16)},
}
caches = {}
for name, options in kinds.items():
    cache = tq.KVCache(1, 16, min_tokens=0, hot_window=4, **options)
    cache.append(k, v, q)
    if name == "qjl values":  # a cut row page whose keys became exact when it was sealed again
        cache.truncate(100)
        cache.append(k[:, 100:], v[:, 100:], q[:, 100:])
    cache.truncate(150)
    caches[name] = cache, np.stack(cache.decode()).tobytes()

pages = [tq.seal_page(k[:, :128], v[:, :128], "tq3_qjl"), tq.seal_tiled(k[:, :128], v[:, :128])]
attended = [tq.attention(q[:, -1:], segments=[page], backend="scalar").tobytes() for page in pages]
with Path(__file__).with_name("pages.pickle").open("xb") as file:
    pickle.dump(
        {"caches": caches, "query": q[0, -1].tobytes(), "pages": pages, "attended": attended}, file
    )
