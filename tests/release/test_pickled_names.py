"""Pickles from earlier releases still open, and new ones name only public modules."""

import functools
import io
import pickle
from pathlib import Path

import cloudpickle
import jax
import oracle
import pytest
from harness import assert_close, run_python
from release.old_pickles import write_layers

import jseq
from jseq._src.pickles import MOVED

OLD = Path(__file__).with_name("old_pickles")
PUBLIC = {"jseq", "jseq.convert", "jseq.linen", "jseq.nnx"}


class Ignored:
    def __new__(cls, *_):
        return super().__new__(cls)


class Watching(pickle.Unpickler):
    """Notes the modules that it looks in. What `prepare` returns may change in any release."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        if module.startswith("jseq") and name in ("Prepared", "Layout"):
            return Ignored
        return super().find_class(module, name)


def modules_named(data):
    """Those of jseq's that opening a pickle looks in."""
    (reader := Watching(data)).load()
    return {module for module in reader.modules if module.partition(".")[0] == "jseq"}


@pytest.mark.parametrize("commit, count", [("e6161ce", 11), ("d50bf83", 23)])
def test_old_layers_compute_what_they_did(commit, count):
    cases = pickle.loads((OLD / f"layers_{commit}.pickle").read_bytes())
    assert len(cases) == count
    for *case, outputs in cases:
        assert_close(write_layers.run(*case), outputs)


def test_an_old_linen_layer_still_initialises():
    cases = pickle.loads((OLD / "layers_d50bf83.pickle").read_bytes())
    layer, params, x, _ = next(case for case in cases if type(case[0]) is jseq.linen.GRU)
    made = jax.eval_shape(layer.init, jax.random.key(0), x)["params"]
    assert made == jax.eval_shape(lambda: params)


def test_old_parameters_and_the_functions_that_a_model_may_hold():
    stored = Watching((OLD / "core.pickle").read_bytes()).load()
    expected = oracle.run("gru", stored["params"], stored["x"])
    assert_close(jseq.gru(stored["params"], stored["x"]), expected)
    assert stored["functions"] == {name: getattr(jseq, name) for name in stored["functions"]}
    assert pickle.loads(b"cjseq._src.linear\nlinear_recurrence\n.") is jseq.linear_recurrence


def test_the_old_pickles_use_every_moved_module():
    named = set().union(*(modules_named(file.read_bytes()) for file in OLD.glob("*.pickle")))
    assert MOVED.keys() - named == {"jseq._src.linear"}  # which the test above names


def test_an_old_pickle_opens_before_jseq_is_imported():
    code = "import pickle, sys; print(len(pickle.load(open(sys.argv[1], 'rb'))))"
    assert run_python("-c", code, OLD / "layers_d50bf83.pickle").split()[-1] == "23"


@pytest.mark.parametrize("pickler", [pickle, cloudpickle], ids=lambda module: module.__name__)
def test_new_pickles_name_only_public_modules(pickler):
    functions = [
        functools.partial(getattr(module, name))
        for module in (jseq, jseq.convert)
        for name in module.__all__
    ]
    assert modules_named(pickler.dumps([*write_layers.layers(), *functions])) == PUBLIC
