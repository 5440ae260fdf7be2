"""A pickle that names the modules of jseq 0.1.0 still opens."""

import pickle
from pathlib import Path

import jax
import oracle
from harness import assert_close

import jseq


def test_prepared_parameters_functions_and_classes():
    stored = pickle.loads((Path(__file__).parent / "old_pickles/core.pickle").read_bytes())
    assert stored["prepared"].packed
    expected = oracle.run("gru", stored["params"], stored["x"])
    assert_close(jseq.gru(stored["prepared"], stored["x"]), expected)
    assert stored["functions"] == {name: getattr(jseq, name) for name in stored["functions"]}
    assert stored["classes"] == [jseq.nnx.LSTM, jseq.linen.GRU]
    for initializer in stored["initializers"]:
        assert initializer(jax.random.key(0), (2, 6)).shape == (2, 6)
