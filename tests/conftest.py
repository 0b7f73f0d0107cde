import functools

import jax
import pytest

from jax_bn import _tuning
from jax_bn._primitives import _lower_through, _settle_p, _sums_p

pytest.register_assert_rewrite("oracle")
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption(
        "--torch", action="store_true", help="run tests that need PyTorch or a download"
    )
    parser.addoption("--accelerator-form", action="store_true", help="lower as for a GPU or TPU")


def pytest_configure(config):
    if config.getoption("--accelerator-form"):
        # The CPU's lowering rules become the ones that every other platform gets.
        for primitive, f in [(_sums_p, _tuning.sums), (_settle_p, _tuning.settle)]:
            _lower_through(primitive, functools.partial(_not_for_cpu, f))


def _not_for_cpu(f, *args, **options):
    return f(*args, **options | {"cpu": False})


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not item.config.getoption("--torch"):
        pytest.skip('needs pip install -e ".[torch]" and pytest --torch')


@pytest.fixture
def cpu_form(request):
    """Whether the CPU's own form of the sums is the one under test."""
    return jax.default_backend() == "cpu" and not request.config.getoption("--accelerator-form")


@pytest.fixture(scope="module")
def tuned_at_every_size():
    """Gives small, quick inputs the form that large ones get."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_tuning, "_SMALL", 1)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
