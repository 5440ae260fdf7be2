"""Real PyTorch modules and the files that people save from them; exports, run in PyTorch."""

import argparse
import collections
import datetime
import pathlib
import sys
import types
import zipfile

import jax
import numpy as np
import oracle
import pytest
import safetensors.torch
import torch
from harness import KINDS, assert_close, normal, problem
from peer_runs import run_torch
from torch import nn

import jseq
from jseq import convert

X = normal(np.random.default_rng(0), 5, 3, 7)
LENGTHS = [5, 2, 4]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:.*(assumed|ignored)")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(7, 4, num_layers=2, bidirectional=True)
        self.head = nn.Linear(8, 7)
        self.blocks = nn.ModuleList([nn.GRU(7, 4)])

    def forward(self, x):
        return self.blocks[0](self.head(self.lstm(x)[0]))[0]


def check_model(layers, model, prefix=""):
    assert list(layers) == [f"{prefix}lstm", f"{prefix}blocks.0"]
    for layer, module in zip(layers.values(), (model.lstm, model.blocks[0]), strict=True):
        assert_close(layer(X), run_torch(module, X))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.ckpt"


@pytest.mark.parametrize(
    "module",
    [
        nn.LSTM(7, 4, num_layers=3, bidirectional=True, proj_size=2),
        nn.LSTM(7, 4, bias=False),
        nn.GRU(7, 4, num_layers=2, bidirectional=True),
        nn.RNN(7, 4, nonlinearity="relu"),
        nn.RNN(7, 4, bidirectional=True),
    ],
    ids=repr,
)
def test_module(module):
    for source in (module, nn.Sequential(nn.Linear(7, 7), module)):
        layer = convert.from_torch(source)
        assert_close(layer(X, lengths=LENGTHS), run_torch(module, X, lengths=LENGTHS))


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cell(cell):
    module = cell(7, 4)
    wanted = jax.tree.leaves(module(torch.tensor(X[0])))[0].detach().numpy()
    assert_close(convert.from_torch(module)(X[:1])[0][0], wanted)


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "old format"])
def test_training_checkpoint(path, as_zip):
    model = Model()
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.tensor(X)).sum().backward()
    optimiser.step()
    checkpoint = {
        "epoch": 3,
        "optimizer_states": [optimiser.state_dict()],
        "state_dict": nn.DataParallel(model).state_dict(),
        "args": argparse.Namespace(folder=pathlib.Path("data")),
        "saved": datetime.datetime(2020, 1, 1),
        "best_loss": np.float64(0.5),
        "history": np.arange(3.0),
        "meters": collections.defaultdict(list, loss=[0.5]),
    }
    torch.save(checkpoint, path, _use_new_zipfile_serialization=as_zip)
    check_model(convert.load(path), model, "state_dict.module.")


def test_lightning_hyperparameters(path, monkeypatch):
    name = "pytorch_lightning.utilities.parsing"
    attribute_dict = type("AttributeDict", (dict,), {"__module__": name})
    with monkeypatch.context() as patch:
        for module in (name.partition(".")[0], name):
            patch.setitem(sys.modules, module, types.SimpleNamespace(AttributeDict=attribute_dict))
        torch.save({"state_dict": Model().state_dict(), "hparams": attribute_dict(lr=0.1)}, path)
    check_model(convert.load(path), Model(), "state_dict.")


def test_cuda_tensors(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(Model().state_dict(), path)
    assert b"cuda:0" in path.read_bytes()
    check_model(convert.load(path), Model())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_other_float_types(path, dtype, save):
    model = Model().to(dtype)
    save(model.state_dict(), path)
    layers = convert.load(path)
    check_model(dict(sorted(layers.items(), reverse=True)), model.float())


def test_onnx_export_of_a_model(path):
    model = Model().eval()
    torch.onnx.export(model, (torch.tensor(X),), path, dynamo=False)
    first, second, gru = convert.load(path).values()
    assert_close(second(first(X)[0])[0], run_torch(model.lstm, X)[0])
    assert_close(gru(X), run_torch(model.blocks[0], X))


def test_onnx_export_of_a_learned_initial_state(path):
    class Learned(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.h = nn.GRU(7, 4), nn.Parameter(torch.ones(1, 1, 4))

        def forward(self, x):
            return self.gru(x, self.h.repeat(1, x.shape[1], 1))[0]

    axes = {"input_names": ["x"], "dynamic_axes": {"x": [0, 1]}}
    torch.onnx.export(Learned(), (torch.tensor(X),), path, dynamo=False, **axes)
    with pytest.warns(UserWarning, match="initial state"):
        convert.load(path)


def test_torchscript_is_refused_and_its_advice_works(path):
    torch.jit.script(Model()).save(str(path))
    with pytest.raises(ValueError, match=r"TorchScript.*torch.jit.load\(path\).state_dict"):
        convert.load(path)
    torch.save(torch.jit.load(path).state_dict(), path)
    check_model(convert.load(path), Model())


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "old format"])
def test_pickled_module_is_refused(path, as_zip):
    torch.save(Model(), path, _use_new_zipfile_serialization=as_zip)
    with pytest.raises(ValueError, match=r"pickled module.*state_dict"):
        convert.load(path)


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "old format"])
def test_code_in_a_checkpoint_does_not_run(path, as_zip):
    marker = path.with_name("marker")

    class MakesAFile:
        def __reduce__(self):
            return open, (str(marker), "w")

    checkpoint = Model().state_dict() | {"extra": MakesAFile()}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=as_zip)
    with pytest.raises(ValueError, match=r"more than weights.*open"):
        convert.load(path)
    assert not marker.exists()


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "old format"])
def test_truncated_checkpoint(path, as_zip):
    torch.save(Model().state_dict(), path, _use_new_zipfile_serialization=as_zip)
    content = path.read_bytes()
    for size in range(20, len(content), len(content) // 30):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            convert.load(path)


def test_repacked_checkpoint(path):
    torch.save(Model().state_dict(), path)
    repacked = path.with_name("repacked")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(repacked, "w", 8) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    check_model(convert.load(repacked), Model())


def test_broadcast_tensor_of_huge_shape(path):
    huge = torch.zeros(1).expand(2**22, 2**20)
    torch.save({"weight_ih_l0": huge, "weight_hh_l0": huge}, path)
    with pytest.raises(ValueError, match="over the limit"):
        convert.load(path)


def test_numpy_arrays_in_a_checkpoint_are_refused(path):
    torch.save(convert.to_torch(problem("lstm")[0]), path)
    with pytest.raises(ValueError, match="not a tensor"):
        convert.load(path)


def test_custom_module_with_pytorchs_names_is_reported():
    module = nn.ParameterDict(nn.LSTMCell(7, 4).named_parameters())
    with pytest.warns(UserWarning, match="assumed that ParameterDict computes"):
        convert.from_torch(module)


def test_reparametrised_module_is_refused():
    module = nn.utils.parametrizations.weight_norm(nn.LSTM(7, 4), "weight_hh_l0")
    with pytest.raises(ValueError, match="reparametrised"):
        convert.from_torch(module)


@pytest.mark.parametrize(
    ("kind", "structure", "arguments", "options"),
    [
        *((kind, {}, {}, {}) for kind in KINDS),
        ("gru", {"bias": False}, {"bias": False}, {}),
        ("lstm", {"projection": 2}, {"proj_size": 2}, {}),
        ("rnn", {}, {"nonlinearity": "relu"}, {"activation": jax.nn.relu}),
    ],
)
def test_export_runs_in_pytorch(kind, structure, arguments, options):
    params, x, state = problem(kind, layers=2, bidirectional=True, **structure)
    module = getattr(nn, kind.upper())(4, 6, num_layers=2, bidirectional=True, **arguments)
    state_dict = convert.to_torch(params, **options)
    module.load_state_dict({key: torch.from_numpy(array) for key, array in state_dict.items()})
    wanted = oracle.run(kind, params, x, state, lengths=LENGTHS, **options)
    assert_close(run_torch(module, x, state, LENGTHS), wanted)
    assert_close(getattr(jseq, kind)(params, x, state, lengths=LENGTHS, **options), wanted)
