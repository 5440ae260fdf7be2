import warnings

import pytest


@pytest.fixture(autouse=True)
def _no_back_end_fails():
    """By default that is only a warning, and the scan would give the right values."""
    warnings.filterwarnings("error", "A back end of jseq failed")
