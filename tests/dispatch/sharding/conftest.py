import jax
import pytest

from jseq._src.backends import costs


@pytest.fixture
def kernel_is_fastest(monkeypatch):
    """For the tests of what the default does on a mesh with a tiny step that it would compile."""
    monkeypatch.setattr(costs, "nanoseconds", lambda way, *_: 1 if way is costs.Way.KERNEL else 1e6)
    jax.clear_caches()  # A cached trace has its back end already.
    yield
    jax.clear_caches()
