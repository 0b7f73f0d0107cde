"""Imports run one way: each part of the package uses only those that come before it."""

import ast
from pathlib import Path

import jax_bn

ROOT = Path(jax_bn.__file__).parent
ORDER = "_types _shards _checks _options _xla _core _functions _flax _tools linen __init__"
RANK = {part: place for place, part in enumerate(ORDER.split())}
RANK["nnx"] = RANK["linen"]  # Through Flax's bridges, a model of either kind may hold the other.


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_import_runs_upward():
    upward = []
    for path in ROOT.rglob("*.py"):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        ours = (name for name in imports(path) if name.startswith("jax_bn."))
        upward += [(path.name, name) for name in ours if RANK[name.split(".")[1]] > RANK[own]]
    assert not upward


def test_only_the_tuned_implementation_knows_the_compiler():
    files = (ROOT / "_core").rglob("*.py")
    users = {path.parent.name for path in files if any("_xla" in name for name in imports(path))}
    assert users == {"tuned"}


def test_no_private_module_of_jax_or_flax_is_imported():
    assert not [name for path in ROOT.rglob("*.py") for name in imports(path) if "._src" in name]
