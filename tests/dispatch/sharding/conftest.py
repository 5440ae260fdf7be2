import pytest

from jseq._src.backends import costs


@pytest.fixture(autouse=True)
def _the_kernel_is_fastest(monkeypatch):
    """These steps are tiny, and are to show what the default does with the kernel on a mesh."""
    monkeypatch.setattr(costs, "nanoseconds", lambda way, *_: 1 if way is costs.Way.KERNEL else 1e6)
