import warnings

import pytest


@pytest.fixture(autouse=True)
def _assumptions_are_errors():
    """An importer states what it assumed in a warning, so a test must expect each one."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("default", "jseq runs its scan")
        yield
