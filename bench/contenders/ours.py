"""jseq as users call it: the public function, under `jit`, with its parameters as arguments."""

import functools
from typing import Any
from unittest import mock

import jax
import numpy as np

import jseq
from bench.cases import Case, Data
from bench.contenders import Trial, demo, jax_trials


def build(
    case: Case, implementation: str | None = None, unroll: int | None = None, prepared: bool = False
) -> Trial:
    if case.task == "demo":
        return _demo_trial()
    if case.task == "reverse":
        reverse = functools.partial(jseq.reverse_sequence, seq_axis=0, batch_axis=1)
        return jax_trials.reverse_trial(case, reverse)

    def forward(data: Data) -> tuple[jax.Array, Any]:
        options = {"lengths": data.lengths, "resets": data.resets, "implementation": implementation}
        if case.cell == "lstm":
            return jseq.lstm(data.params, data.x, data.state, **options)
        y, h = jseq.gru(data.params, data.x, data.state[0] if data.state else None, **options)
        return y, (h,)

    if prepared:
        return jax_trials.recurrent_trial(case, forward, jseq.prepare)
    if unroll is None:
        return jax_trials.recurrent_trial(case, forward)
    from jseq._src.scan import plan as scan_plan

    # The accelerator's plan, on whichever device this is. Both names are read while tracing.
    with mock.patch.multiple(
        scan_plan, ACCELERATOR_UNROLL=unroll, cpu_plan=scan_plan.accelerator_plan
    ):
        return jax_trials.recurrent_trial(case, forward)


def _demo_trial() -> Trial:
    stress = demo.import_example("stress")
    train, test = demo.load_words()
    jax.clear_caches()  # compilation is part of the loop's time
    return Trial(
        lambda: jax.block_until_ready(stress.train(train)),
        lambda params: {"accuracy": np.array(stress.accuracy(params, test))},
    )
