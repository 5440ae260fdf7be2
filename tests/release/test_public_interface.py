"""Pins the public names and signatures, which programs depend on.

A release may add a name or an optional argument to these tables. It may not remove or change one.
"""

import functools
import inspect
import pydoc
import re
import sys

import jax
import jax.numpy as jnp
import pytest
from harness import TESTS

import jseq

ROOT = TESTS.parent

STACK = "num_layers=1, bidirectional=False"
INITS = "kernel_init=..., recurrent_kernel_init=..., bias_init=..."
LSTM_STRUCTURE = "proj_size=None, use_peepholes=False, forget_bias=1.0"
INIT = f"key, input_size, hidden_size, *, {STACK}, use_bias=True, {INITS}, dtype=float32"
TIMING = "lengths=None, mask=None, resets=None, reset_state=None"
UNROLLING = f"{TIMING}, batch_first=False, reverse=False, dropout=0.0, key=None"
CELL = "activation=tanh, precision=None"
GATES = "gate_activation=sigmoid"
RUN = f"params, x, state=None, *, {UNROLLING}, {CELL}, recurrent_dropout=0.0, implementation=None"

FUNCTIONS = {
    "init_lstm": f"{INIT}, {LSTM_STRUCTURE}",
    "init_gru": INIT,
    "init_rnn": INIT,
    "lstm": f"{RUN}, {GATES}",
    "gru": f"{RUN}, {GATES}, reset_after=True",
    "rnn": RUN,
    "lstm_step": f"cell, x, state, *, {CELL}, {GATES}",
    "gru_step": f"cell, x, h, *, {CELL}, {GATES}, reset_after=True",
    "rnn_step": f"cell, x, h, *, {CELL}",
    "lstm_gates": "cell, x, h",
    "zero_state": "params, batch_shape=(), *, out_sharding=None",
    "enable": "on=True",
    "fuse": "f, *, implementation=None",
    "scan": "f, init, xs=None, length=None, reverse=False, unroll=1, _split_transpose=False, *, "
    "implementation=None",
    "explain": "f, /, *args, **kwargs",
    "prepare": "params, *, dtype=None",
    "unroll": f"step, params, x, state=None, *, {UNROLLING}, implementation=None",
    "init_stack": f"init_cell, key, input_size, output_size, *, {STACK}",
    "linear_recurrence": f"a, b, state=None, *, {TIMING}, batch_first=False, reverse=False",
    "reverse_sequence": "x, lengths, *, seq_axis, batch_axis=0",
    "sequence_mask": "lengths, maxlen=None, *, dtype=bool",
}

CONVERTERS = {
    "Imported": "kind, params, options",
    "load": "path, *, names=None, options=None",
    "from_onnx": "model",
    "from_torch": "module_or_state_dict, *, prefix='', nonlinearity=None",
    "from_mindspore": "cell_or_parameters, *, prefix='', nonlinearity=None",
    "from_megengine": f"flat, *, input_size, hidden_size, {STACK}, use_bias=True, "
    "nonlinearity=None",
    "from_keras": "layer_or_weights, *, prefix='', activation=None, gate_activation=None, "
    "reset_after=None, reverse=None",
    "from_flax": "params, *, prefix='', reverse=None, activation=None, gate_activation=None, "
    "reset_after=None",
    "from_haiku": "params, *, prefix=''",
    "from_equinox": "cell, *, prefix=''",
    "to_torch": "params, **options",
    "to_onnx": "params, **options",
}

LAYER = (
    f"batch_first, {STACK}, use_bias=True, {INITS}, {CELL}, reverse=False, dropout=0.0, "
    "recurrent_dropout=0.0, deterministic=False, dtype=None, param_dtype=float32, "
    "implementation=None"
)
LAYERS = {
    "LSTM": f"{LAYER}, {GATES}, {LSTM_STRUCTURE}",
    "GRU": f"{LAYER}, {GATES}, reset_after=True",
    "RNN": LAYER,
}
LAYER_CALL = f"x, state=None, *, {TIMING}, key=None, deterministic=None"

NAMES = {
    **FUNCTIONS,
    "nnx.fuse": FUNCTIONS["fuse"],
    **{f"convert.{name}": arguments for name, arguments in CONVERTERS.items()},
    **{
        f"nnx.{name}": f"input_size, hidden_size, *, {options}, rngs, keep_rngs=True"
        for name, options in LAYERS.items()
    },
    **{f"linen.{name}": f"hidden_size, *, {options}" for name, options in LAYERS.items()},
}
METHODS = {
    "convert.Imported.__call__": "x, state=None, **options",
    **{
        f"{api}.{name}.zero_state": "batch_shape=(), *, out_sharding=None"
        for api in ("nnx", "linen")
        for name in LAYERS
    },
    **{f"{api}.{name}.__call__": LAYER_CALL for api in ("nnx", "linen") for name in LAYERS},
    **{
        f"nnx.{name}.from_params": "params, *, batch_first, rngs=None, **options" for name in LAYERS
    },
}


def look_up(name):
    return functools.reduce(getattr, name.split("."), jseq)


def arguments_of(target):
    """What a caller can tell of a signature: keyword-only arguments have no order."""
    signature = inspect.signature(target.__init__ if inspect.isclass(target) else target)
    # `parent` and `name` are linen's own.
    arguments = [
        p for p in signature.parameters.values() if p.name not in ("self", "parent", "name")
    ]
    in_order = [p.name for p in arguments if p.kind != p.KEYWORD_ONLY]
    # The default initialisers are promised by their distribution, which other tests check.
    defaults = {p.name: ... if p.name.endswith("_init") else p.default for p in arguments}
    return in_order, {p.name: (p.kind, defaults[p.name]) for p in arguments}


def parse(arguments):
    names = {"tanh": jnp.tanh, "sigmoid": jax.nn.sigmoid, "float32": jnp.float32}
    return arguments_of(eval(f"lambda {' '.join(arguments.split())}: None", names))


def test_public_names():
    submodules = {"convert", "linen", "nnx"}
    assert {name for name in dir(jseq) if not name.startswith("_")} == {*FUNCTIONS, *submodules}
    exported = [f"{module}.{name}" for module in submodules for name in look_up(module).__all__]
    assert sorted([*jseq.__all__, *exported]) == sorted(NAMES)


@pytest.mark.parametrize("name", NAMES | METHODS)
def test_signature(name):
    assert arguments_of(look_up(name)) == parse((NAMES | METHODS)[name])


@pytest.mark.parametrize("name", NAMES)
def test_docstring_has_shapes_and_an_example(name):
    prose, prompt, _ = look_up(name).__doc__.partition(">>> ")
    assert prompt, "no example"
    shapes = re.search(r"\[[^]]*\b([TBIHLD]|\dH|batch|maxlen)\b[^]]*\]|shape|width", prose)
    assert shapes or NAMES[name].startswith(("f, ", "on=")), "no shapes"  # These take no arrays.


def test_api_reference_shows_the_real_signatures():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    blocks = "".join(re.findall(r"(?ms)^```text\n(.*?)^```$", page))
    shown = dict(re.findall(r"(?ms)^(\w+)\((.*?)\)$", blocks))
    assert {name: parse(arguments) for name, arguments in shown.items()} == {
        name: arguments_of(look_up(name)) for name in jseq.__all__
    }


def test_only_nnx_is_lost_if_flaxs_does_not_import(monkeypatch):
    assert jseq.nnx
    monkeypatch.delattr("jseq.nnx")
    monkeypatch.delitem(sys.modules, "jseq.nnx")
    monkeypatch.delattr("flax.nnx")
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    with pytest.raises(ImportError, match=f'does not import on JAX .*"jax<{jax.__version__}"'):
        jseq.nnx.LSTM  # noqa: B018
    assert {"convert", "linen", "nnx"} & set(dir(jseq)) == {"convert", "linen"}
    assert "lstm" in pydoc.render_doc(jseq)


def test_version_is_the_packages():
    assert f'\nversion = "{jseq.__version__}"\n' in (ROOT / "pyproject.toml").read_text("utf-8")
