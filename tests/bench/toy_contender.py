"""A contender that imports no framework, and goes wrong on request."""

import os

import numpy as np

from bench.contenders import Trial


def build(case, fault=None):
    if fault == "crash":
        os._exit(3)
    if fault == "raise":
        raise RuntimeError("no such kernel")
    y = np.full(3, 2.0 if fault == "wrong" else 1.0)
    return Trial(lambda: y, lambda y: {"y": y})
