"""`jax.export` with symbolic T and B, for CPU, CUDA and TPU."""

import pickle
from functools import partial

import jax
import numpy as np
import oracle
import pytest
from harness import (
    FUSED_KINDS,
    assert_close,
    cotangents_for,
    kernels_in,
    problem,
    random_flags,
    run_python,
    sequence_function,
)
from jax import export

import jseq

PLATFORMS = ["cpu", "cuda", "tpu"]
RUN_WITHOUT_JSEQ = """
import pickle, sys
sys.modules["jseq"] = None  # Importing it now raises.
import jax

with open(sys.argv[1], "rb") as file:
    jobs = pickle.load(file)
results = []
for serialised, args, flags, cotangents in jobs:
    call = jax.export.deserialize(serialised).call
    outputs, pull_back = jax.vjp(lambda *args: call(*args, **flags), *args)
    results.append(jax.device_get((outputs, pull_back(cotangents))))
with open(sys.argv[1], "wb") as file:
    pickle.dump(results, file)
"""


def inputs(kind, steps, batch):
    args = problem(kind, steps, batch, bidirectional=True)
    return args, random_flags(args[1]) | {"lengths": (steps - np.arange(batch, dtype="i4")) % 20}


def symbolic(function, args, flags):
    shapes = (None, "T, B, _", "_, B, _"), {"mask": "T, B", "resets": "T, B", "lengths": "B"}
    args, flags = export.symbolic_args_specs((args, flags), shapes)
    return export.export(jax.jit(function), platforms=PLATFORMS)(*args, **flags)


@pytest.mark.quick(1)
@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_programs_and_their_gradients_run_without_jseq(kind, tmp_path):
    jobs, expected = [], []
    exported = symbolic(sequence_function(kind), *inputs(kind, 5, 3))
    assert exported.platforms == tuple(PLATFORMS)
    serialised = exported.serialize(vjp_order=1)
    for steps, batch in [(1, 1), (19, 7)]:
        args, flags = inputs(kind, steps, batch)
        outputs = oracle.run(kind, *args, **flags)
        cotangents = cotangents_for(outputs)
        jobs.append((serialised, args, flags, cotangents))
        expected.append((outputs, oracle.gradients(kind, *args, cotangents, **flags)))

    path = tmp_path / "jobs.pickle"
    path.write_bytes(pickle.dumps(jobs))
    run_python("-c", RUN_WITHOUT_JSEQ, path)
    assert_close(pickle.loads(path.read_bytes()), expected)


@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_a_gradient_is_exported(kind):
    def loss(*args, **flags):
        return getattr(jseq, kind)(*args, **flags)[0].sum()

    exported = symbolic(jax.grad(loss, (0, 1, 2)), *inputs(kind, 5, 3))
    assert not kernels_in(exported.mlir_module())
    args, flags = inputs(kind, 11, 2)
    cotangents = np.ones((11, 2, 12)), jax.tree.map(np.zeros_like, args[2])
    assert_close(exported.call(*args, **flags), oracle.gradients(kind, *args, cotangents, **flags))


def test_fixed_shapes_for_the_cpu_alone_hold_no_kernel_either():
    args = problem("lstm")
    exported = export.export(jax.jit(jseq.lstm))(*args)
    assert not kernels_in(exported.mlir_module())
    assert_close(exported.call(*args), oracle.run("lstm", *args))


def test_every_other_function_takes_symbolic_shapes():
    params, x, _ = problem("rnn", 7, 2, layers=2)
    options = {"batch_first": True, "dropout": 0.3, "key": jax.random.key(0)}

    def function(x, lengths):
        state = jseq.zero_state(params, x.shape[:1])
        return (
            jseq.rnn(params, x, lengths=lengths, recurrent_dropout=0.3, **options),
            jseq.unroll(jseq.rnn_step, params, x, state, lengths=lengths, **options),
            jseq.reverse_sequence(x, lengths, seq_axis=1),
            jseq.sequence_mask(lengths, x.shape[1]),
        )

    args = x.swapaxes(0, 1), np.array([7, 3], "i4")
    specs = export.symbolic_args_specs(args, ("B, T, _", "B"))
    exported = export.export(jax.jit(function), platforms=PLATFORMS)(*specs)
    assert_close(exported.call(*args), jax.jit(function)(*args))


@pytest.mark.cpu
def test_the_named_kernel_refuses_export():
    function = jax.jit(partial(jseq.lstm, implementation="native"))
    with pytest.raises(NotImplementedError, match="export"):
        export.export(function)(*problem("lstm"))
