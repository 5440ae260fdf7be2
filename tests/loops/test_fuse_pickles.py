"""What `fuse` returns can be pickled if what it was given can."""

import functools
import inspect
import pickle

import jax
import pytest
from harness import assert_close
from loops.small_loops import H, W, X, rnn

import jseq

pytestmark = pytest.mark.cpu


@functools.partial(jseq.fuse, implementation="native")
def decorated(w, x, h):
    return rnn(w, x, h)


def with_own_weights(self, x, h):
    return rnn(self.w, x, h)


class Model:
    w = W
    assigned = jseq.fuse(with_own_weights)

    def apply(self, w, x, h):
        return rnn(w, x, h)


@pytest.mark.parametrize("f", [rnn, functools.partial(rnn), Model().apply, None])
def test_a_copy_computes_the_same_and_is_still_fused(f):
    fused = jseq.fuse(f, implementation="native") if f else decorated
    copy = pickle.loads(pickle.dumps(fused))
    assert_close(jax.jit(copy)(W, X, H), rnn(W, X, H))
    assert jseq.explain(copy, W, X, H)[0].forward.runs_on != "scan"
    assert list(inspect.signature(copy).parameters) == ["w", "x", "h"]


def test_it_can_be_assigned_as_a_method():
    assert_close(Model().assigned(X, H), rnn(W, X, H))
