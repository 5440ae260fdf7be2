"""One way to build and call a layer of either framework."""

import pytest
from flax import nnx

import jseq

every_framework = pytest.mark.parametrize("framework", ["nnx", "linen"])


def layer_class(framework, kind):
    return getattr(getattr(jseq, framework), kind.upper())


def params_of(layer):
    return nnx.to_pure_dict(nnx.state(layer, nnx.Param))


def bound(framework, kind, params, structure, *, batch_first=False, **options):
    """A callable layer that holds `params`. linen needs their `structure` spelled out."""
    cls = layer_class(framework, kind)
    if framework == "nnx":
        return cls.from_params(params, batch_first=batch_first, **options)
    return cls(**structure, batch_first=batch_first, **options).bind({"params": params})
