"""The fused cells of Flax under `nnx.RNN`, inside plain `jax.jit` so that a call costs no nnx."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import jseq
from bench.cases import Case, Data
from bench.contenders import Trial, jax_trials


def build(case: Case, fused: bool = False, constant: bool = False) -> Trial:
    graphs = [_cell_graph(case, layer) for layer in range(case.layers)]

    def make_cell(params: dict, layer: int) -> nnx.Module:
        state = {
            "dense_i": {"kernel": params["kernel"]},
            "dense_h": {"kernel": params["recurrent_kernel"]},
        }
        state["dense_h" if case.cell == "lstm" else "dense_i"]["bias"] = params["bias"]
        return nnx.merge(graphs[layer], jax.tree.map(nnx.Param, state))

    def initial_carry(data: Data, row: int) -> Any:
        dtype = jnp.result_type(data.x, data.params["l0"]["kernel"])
        if data.state is None:
            leaves = [jnp.zeros((case.batch, case.hidden), dtype)] * 2
        else:
            leaves = [leaf[row].astype(dtype) for leaf in data.state]
        return (leaves[1], leaves[0]) if case.cell == "lstm" else leaves[0]

    def forward(data: Data) -> tuple[jax.Array, Any]:
        x, finals = data.x, []
        for layer in range(case.layers):
            halves = []
            for direction, name in enumerate(case.cell_names(layer)):
                cell = make_cell(data.params[name], layer)
                carry = initial_carry(data, layer * case.directions + direction)
                carry, y = _scan(cell, carry, x, data, reverse=direction == 1)
                halves.append(y)
                finals.append(carry[::-1] if case.cell == "lstm" else (carry,))
            x = jnp.concatenate(halves, axis=-1)
        if case.ragged and case.task == "training":  # Flax's outputs run on through the padding
            x = jnp.where(jnp.arange(case.steps)[:, None, None] < data.lengths[:, None], x, 0)
        return x, tuple(map(jnp.stack, zip(*finals, strict=True))) if case.streamed else None

    return jax_trials.recurrent_trial(
        case, jseq.fuse(forward) if fused else forward, constant=constant
    )


def _cell_graph(case: Case, layer: int) -> nnx.GraphDef:
    cell = nnx.OptimizedLSTMCell if case.cell == "lstm" else nnx.GRUCell
    return nnx.graphdef(
        nnx.eval_shape(lambda: cell(case.input_width(layer), case.hidden, rngs=nnx.Rngs(0)))
    )


def _scan(cell: nnx.Module, carry: Any, x: jax.Array, data: Data, *, reverse: bool) -> Any:
    if data.resets is None:
        rnn = nnx.RNN(cell, time_major=True, reverse=reverse, keep_order=True, rngs=False)
        return rnn(x, initial_carry=carry, seq_lengths=data.lengths, return_carry=True)

    def step(carry: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        x, reset = inputs
        return cell(jax.tree.map(lambda leaf: jnp.where(reset[:, None], 0, leaf), carry), x)

    # Going backwards, an episode begins one step after the flag that opens the next.
    resets = jnp.pad(data.resets[1:], ((0, 1), (0, 0))) if reverse else data.resets
    return jax.lax.scan(step, carry, (x, resets), reverse=reverse)
