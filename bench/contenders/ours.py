"""jseq as users call it: the public function, under `jit`."""

import functools
from typing import Any

import jax

import jseq
from bench.cases import Case, Data
from bench.contenders import Trial, Unavailable, changed_cells, jax_trials, linear
from jseq._src.backends.xla.taped_scan import SCAN
from jseq._src.reference import plan

_USUAL_UNROLL = plan.ACCELERATOR_UNROLL


def build(
    case: Case,
    implementation: Any = None,
    unroll: int | None = None,
    prepared: bool = False,
    constant: bool = False,
) -> Trial:
    """The parameters are arguments, or with `constant` the jitted function closes over them."""
    if case.cell == "linear":
        return linear.build(case)
    if case.variant:
        return changed_cells.build(case)
    plan.ACCELERATOR_UNROLL = unroll or _USUAL_UNROLL
    if implementation == "scan":  # What jax.export gives a program, with its gradient inside.
        implementation = SCAN
    if unroll:  # The accelerator's plan, on whichever device this is.
        implementation, plan.cpu_plan = SCAN, plan.accelerator_plan

    def forward(data: Data) -> tuple[jax.Array, Any]:
        options = {"lengths": data.lengths, "resets": data.resets, "implementation": implementation}
        if case.cell == "lstm":
            return jseq.lstm(data.params, data.x, data.state, **options)
        y, h = jseq.gru(data.params, data.x, data.state[0] if data.state else None, **options)
        return y, (h,)

    if implementation == "native" and jax.default_backend() == "tpu":
        raise Unavailable("jseq has no kernel for a TPU")
    if prepared or case.dtype == "int8":
        prepare = functools.partial(jseq.prepare, dtype="int8" if case.dtype == "int8" else None)
        return jax_trials.recurrent_trial(case, forward, prepare, constant)
    return jax_trials.recurrent_trial(case, forward, constant=constant)
