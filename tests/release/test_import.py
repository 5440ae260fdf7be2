"""`import jseq` stays cheap: it loads little beyond what JAX has loaded, and starts nothing."""

import json
import sys

import pytest
from harness import run_python

PROBE = """
import json, sys
import jax

before = set(sys.modules)
import jseq

added = sorted(set(sys.modules) - before)
# JAX refuses this option once any array or device has been touched.
jax.config.update("jax_num_cpu_devices", 3)
devices = len(jax.devices("cpu"))

jseq.convert.load
with_convert = sorted(sys.modules)
jseq.nnx.LSTM, jseq.linen.LSTM
print(json.dumps({"added": added, "devices": devices, "with_convert": with_convert}))
"""


@pytest.fixture(scope="module")
def imported():
    return json.loads(run_python("-c", PROBE).splitlines()[-1])


def packages(modules):
    return {module.partition(".")[0] for module in modules}


def test_import_loads_no_other_library(imported):
    assert packages(imported["added"]) - sys.stdlib_module_names - {"jax", "jaxlib"} == {"jseq"}


def test_submodules_wait_for_first_use(imported):
    assert not {"jseq.convert", "jseq.linen", "jseq.nnx"} & set(imported["added"])


def test_import_starts_no_back_end(imported):
    assert imported["devices"] == 3


def test_converters_load_no_framework_or_file_library_until_needed(imported):
    heavy = {"equinox", "flax", "h5py", "haiku", "keras", "onnx", "safetensors", "torch"}
    assert not heavy & packages(imported["with_convert"])
