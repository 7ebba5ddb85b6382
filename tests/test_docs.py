"""The manual's examples run."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.end_to_end

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


@pytest.mark.parametrize("page", [page for page, blocks in EXAMPLES.items() if blocks])
def test_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), names)
    assert len(names) > 1
