"""Cells other than the standard ones: jseq's variants, and the gallery's steps."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jseq
from bench.cases import Case, Data
from bench.contenders import Trial, jax_trials
from examples import custom_cells

# The step, and how many arrays its state has.
STEPS = {
    ("lstm", "layer-norm"): (custom_cells.layer_norm_step, 2),
    ("gru", "layer-norm"): (custom_cells.layer_norm_gru_step, 1),
    ("lstm", "exponential"): (custom_cells.slstm_step, 4),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "reset-first": {"reset_after": False},
    "dropout": {"recurrent_dropout": 0.1},
    "hard": {"gate_activation": jax.nn.hard_sigmoid},
    "relu": {"activation": jax.nn.relu},
}
# With a gain of 1 a layer-normalised cell is chaotic, and no two implementations agree for long.
GAIN = 0.25


def build(case: Case, plain: bool = False) -> Trial:
    """With `plain`, the step is run by `lax.scan` as one would write it by hand."""
    forward = _plain_scan if plain else _unrolled if case.is_own else _variant
    changed = functools.partial(_changed, case)

    def prepare(params: dict) -> dict:
        return jax.device_put({name: changed(name, cell) for name, cell in params.items()})

    return jax_trials.recurrent_trial(case, lambda data: (forward(case, data), None), prepare)


def _changed(case: Case, name: str, cell: dict) -> dict:
    """The standard cell's parameters, cut down or added to."""
    hidden, width = case.hidden, case.output_width
    inputs = case.input_width(int(name[1:].removesuffix("_reverse")))
    cell = {name: np.asarray(leaf) for name, leaf in cell.items()}
    if case.variant == "plain":
        return {name: leaf[..., :hidden] for name, leaf in cell.items()}
    if case.variant == "projection":
        recurrent = cell["recurrent_kernel"]
        cut = {"kernel": cell["kernel"][:inputs], "recurrent_kernel": recurrent[:width]}
        return cell | cut | {"projection": recurrent[:, :width]}
    if case.variant == "peepholes":
        return cell | {"peephole": cell["recurrent_kernel"][:3, :hidden]}
    if case.variant == "layer-norm":
        gains = np.full_like(cell["bias"], GAIN)
        cell |= {"input_gain": gains, "recurrent_gain": gains}
        if case.cell == "lstm":
            cell |= {"cell_gain": gains[:hidden], "cell_bias": cell["bias"][:hidden]}
    return cell


def _variant(case: Case, data: Data) -> jax.Array:
    function = getattr(jseq, "rnn" if case.variant == "plain" else case.cell)
    return function(data.params, data.x, key=jax.random.key(0), **OPTIONS.get(case.variant, {}))[0]


def _step_and_zeros(case: Case, *cells: int) -> tuple[Any, Any]:
    step, arrays = STEPS[case.cell, case.variant]
    zeros = jnp.zeros((*cells, case.batch, case.hidden))
    return step, zeros if arrays == 1 else (zeros,) * arrays


def _unrolled(case: Case, data: Data) -> jax.Array:
    step, state = _step_and_zeros(case, len(data.params))
    return jseq.unroll(step, data.params, data.x, state)[0]


def _plain_scan(case: Case, data: Data) -> jax.Array:
    (step, state), x = _step_and_zeros(case), data.x

    def scanned(name: str, x: jax.Array) -> jax.Array:
        def body(state: Any, x_t: jax.Array) -> Any:
            return step(data.params[name], x_t, state)[::-1]

        return jax.lax.scan(body, state, x, reverse=name.endswith("_reverse"))[1]

    for layer in range(case.layers):
        x = jnp.concatenate([scanned(name, x) for name in case.cell_names(layer)], -1)
    return x
