"""The Python examples of the manual run, each page's in order and in one namespace.

The line `<!-- not run: REASON -->` before an example leaves it out.
"""

import re
from pathlib import Path

import pytest

import turboquant_c as tq

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"^(<!-- not run: .*? -->\n+)?```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    """Each is padded, so that a traceback gives the page's own line numbers."""
    text = page.read_text(encoding="utf-8")
    matches = (match for match in EXAMPLE.finditer(text) if not match[1])
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in matches]


PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if examples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for source in examples(page):
        for extra in re.findall(r"^(?:import|from) (torch|transformers)", source, re.MULTILINE):
            pytest.importorskip(extra)
        exec(compile(source, page, "exec"), namespace)


def test_the_reference_names_everything_public():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "python.md").read_text(encoding="utf-8")))
    members = [name for name in vars(tq.KVCache) if not name.startswith("_")]
    assert {*tq.__all__, *members} <= words
    options = set(re.findall(r"`(\w+)`", (ROOT / "docs" / "cache.md").read_text(encoding="utf-8")))
    assert tq.CacheOptions.__annotations__.keys() <= options
