"""Every example in the README, the docs and the docstrings runs, and says what it does."""

import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_bn

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_page(page):
    """A page's examples run in order, as one program, and make their own assertions."""
    code = "\n".join(examples(page))
    assert "assert" in code
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", ["jax_bn", "jax_bn.linen", "jax_bn.nnx"])
def test_docstrings(package):
    module, runner = importlib.import_module(package), doctest.DocTestRunner()
    reference = (ROOT / "docs/api.md").read_text()
    for name in module.__all__:
        assert re.search(rf"[`.]{name}\b", reference)
        names = {"jax": jax, "jnp": jnp, "np": np, "jax_bn": jax_bn}
        for test in doctest.DocTestFinder(recurse=False).find(
            getattr(module, name), name, globs=names
        ):
            runner.run(test)
    assert runner.tries > 0 and runner.failures == 0
