import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs_and_its_assertions_hold(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "assert " in code
    if "flax" in code:
        # Flax imports JAX's internals, and can lag its newest release.
        try:
            importlib.import_module("flax.nnx")
        except (ImportError, AttributeError) as error:
            pytest.skip(f"Flax cannot be imported: {error}")
    exec(compile(code, str(page), "exec"), {})
