"""Whole programs, as their users write them, to be raced with and without `jseq.enable()`.

A program takes `tiny`, builds its model and data, and gives a call that returns its results. It has
a module for its library, so that importing it is no part of any time.
"""

import importlib

import jax
import numpy as np

MODULES = {
    "keras_fit": "with_keras",
    "keras_predict": "with_keras",
    "nnx_training": "with_flax",
    "linen_unjitted": "with_flax",
    "equinox_training": "with_equinox",
    "ppo": "ppo",
    "ppo_seeds": "ppo",
    "numpyro_nuts": "with_numpyro",
    "numpyro_svi": "with_numpyro",
    "dynamax_hmm_em": "with_dynamax",
    "dynamax_lgssm_em": "with_dynamax",
    "diffrax_solve": "with_diffrax",
    "diffrax_gradient": "with_diffrax",
    "optax_ctc": "with_optax",
    "mlp_epochs": "with_optax",
}


def load(name):
    return getattr(importlib.import_module(f"{__name__}.{MODULES[name]}"), name)


def arrays_of(results):
    leaves = jax.tree.leaves_with_path(results)
    return {jax.tree_util.keystr(path): np.asarray(a) for path, a in leaves}
