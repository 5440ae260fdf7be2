"""Whole models around jseq's functions and layers, exported by jax2onnx and run in ONNX Runtime."""

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import oracle
import pytest
from flax import nnx
from harness import FUSED_KINDS, KINDS, assert_close, kernels_called, normal, problem, random_flags
from peer_runs import run_onnx

import jseq


def exported(model, *arguments, shapes=None):
    """`model` as a function that runs in ONNX Runtime, and returns a list of arrays."""
    types = shapes or [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arguments]
    graph = jax2onnx.to_onnx(model, types)
    names = [value.name for value in graph.graph.input]
    return lambda *arrays: run_onnx(graph, **dict(zip(names, arrays, strict=True)))


def assert_exports(model, arguments, expected, tolerance=1e-5):
    assert_close(exported(model, *arguments)(*arguments), jax.tree.leaves(expected), tolerance)


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_with_a_head(kind, implementation):
    params, x, state = problem(kind, layers=2, bidirectional=True)
    head, lengths = normal(np.random.default_rng(1), 12, 2), np.int32([5, 0, 3])

    def model(x, lengths, *state):
        options = {"lengths": lengths, "implementation": implementation}
        y, final = getattr(jseq, kind)(params, x, state if kind == "lstm" else state[0], **options)
        return y @ head, final

    y, final = oracle.run(kind, params, x, state, lengths=lengths)
    arguments = x, lengths, *jax.tree.leaves(state)
    # Neither the call before the export nor the one after it may share its trace.
    assert_close(model(*arguments), (y @ head, final))
    assert_exports(model, arguments, (y @ head, final))
    assert_close(model(*arguments), (y @ head, final))
    if kind in FUSED_KINDS and not implementation:  # So small a plain RNN is faster on the scan.
        assert kernels_called(model, *arguments)


@pytest.mark.parametrize(
    "kind, structure, options",
    [
        ("lstm", {"bidirectional": True}, {}),
        ("lstm", {"projection": 3, "peepholes": True}, {"gate_activation": jax.nn.hard_sigmoid}),
        ("gru", {"bias": False}, {"reset_after": False, "reverse": True}),
        ("rnn", {}, {"activation": jax.nn.relu}),
    ],
)
def test_masks_resets_and_variants(kind, structure, options):
    params, x, _ = problem(kind, **structure)
    flags = random_flags(x)

    def model(x, mask, resets):
        return getattr(jseq, kind)(params, x, mask=mask, resets=resets, **options)

    assert_exports(model, (x, *flags.values()), oracle.run(kind, params, x, **flags, **options))


@pytest.mark.parametrize("api", ["nnx", "linen"])
@pytest.mark.parametrize("kind", KINDS)
def test_layers(kind, api):
    params, x, _ = problem(kind, bidirectional=True)
    y, _ = oracle.run(kind, params, x)
    layer, head = getattr(getattr(jseq, api), kind.upper()), nnx.Linear(12, 2, rngs=nnx.Rngs(0))
    if api == "nnx":
        run = layer.from_params(params, batch_first=True)
    else:
        run = layer(6, bidirectional=True, batch_first=True).bind({"params": params})
    expected = y.swapaxes(0, 1) @ head.kernel[...] + head.bias[...]
    assert_exports(lambda x: head(run(x)[0]), [x.swapaxes(0, 1).copy()], expected)


@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_steps_and_rows(kind):
    params, x, _ = problem(kind, bidirectional=True)
    run = exported(lambda x: getattr(jseq, kind)(params, x), shapes=[("T", "B", 4)])
    for part in (x, x[:2, :1].copy()):
        assert_close(run(part), jax.tree.leaves(oracle.run(kind, params, part)))


@pytest.mark.parametrize("dtype, tolerance", [(None, 1e-5), ("int8", 2e-2)])
def test_prepared_parameters(dtype, tolerance):
    params, x, _ = problem("gru")
    prepared = jseq.prepare(params, dtype=dtype)
    assert_exports(lambda x: jseq.gru(prepared, x), [x], oracle.run("gru", params, x), tolerance)


def test_an_unrolled_step():
    params, x, state = problem("lstm", bidirectional=True)
    mask = random_flags(x)["mask"]

    def model(x, mask):
        return jseq.unroll(jseq.lstm_step, params, x, state, mask=mask)

    assert_exports(model, (x, mask), oracle.run("lstm", params, x, state, mask=mask))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("a_shape", [(4,), (5, 3, 4)])
def test_a_linear_recurrence(a_shape, reverse):
    rng = np.random.default_rng(0)
    a, b, first = 0.5 * normal(rng, *a_shape), normal(rng, 5, 3, 4), normal(rng, 3, 4)
    lengths, y, h = np.int32([5, 0, 3]), np.zeros_like(b), first
    for t in range(5)[:: -1 if reverse else 1]:
        real = (t < lengths)[:, None]
        h = np.where(real, np.broadcast_to(a, b.shape)[t] * h + b[t], h)
        y[t] = real * h

    def model(b, first, lengths):
        return jseq.linear_recurrence(a, b, first, lengths=lengths, reverse=reverse)

    assert_exports(model, (b, first, lengths), (y, h))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float32])
def test_a_mask_of_numbers(dtype):
    params, x, _ = problem("gru")
    mask = random_flags(x)["mask"]
    expected = oracle.run("gru", params, x, mask=mask)
    assert_exports(lambda x, m: jseq.gru(params, x, mask=m), (x, mask.astype(dtype)), expected)


@pytest.mark.parametrize(
    "scan, reverse",
    [(jseq.scan, False), (jseq.scan, True), (jseq.fuse(jax.lax.scan), False)],
    ids=["scan", "reversed", "fuse"],
)
def test_fused_loops_become_plain_ones(scan, reverse):
    rng = np.random.default_rng(0)
    x, matrix = normal(rng, 5, 3, 4), normal(rng, 4, 4)

    def model(x, scan=scan):
        return scan(lambda h, x_t: (jnp.tanh(h @ matrix + x_t),) * 2, x[0], x, reverse=reverse)

    assert_exports(lambda x: model(x), [x], model(x, jax.lax.scan))


def test_a_named_kernel_is_refused():
    params, x, _ = problem("gru")
    with pytest.raises(NotImplementedError, match="jax2onnx"):
        exported(lambda x: jnp.tanh(jseq.gru(params, x, implementation="native")[0]), x)
