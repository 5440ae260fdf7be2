"""Real PyTorch modules and the files that people save from them; exports, run in PyTorch."""

import argparse
import collections
import dataclasses
import datetime
import os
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
from torch.nn.utils import prune

import jseq
from jseq import convert

X = normal(np.random.default_rng(0), 5, 3, 7)
LENGTHS = [5, 2, 4]
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", r"error:.*(assumed|ignored \[|skipped)"
)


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


@pytest.mark.parametrize("axes", [{"x": [0, 1]}, None], ids=["any batch", "fixed batch"])
@pytest.mark.parametrize(
    "spread",
    [
        lambda h, n: h.repeat(1, n, 1),
        lambda h, n: h.tanh().expand(-1, n, -1).contiguous(),
        lambda h, n: h + torch.zeros(4, n, 4),
    ],
)
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN])
def test_onnx_export_of_a_learned_initial_state(path, cls, spread, axes):
    class Learned(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = cls(7, 4, num_layers=2, bidirectional=True)
            self.h, self.c = (nn.Parameter(torch.randn(4, 1, 4)) for _ in range(2))

        def forward(self, x):
            h, c = (spread(state, x.shape[1]) for state in (self.h, self.c))
            return self.rnn(x, (h, c) if cls is nn.LSTM else h)[0]

    model, names = Learned(), {"input_names": ["x"], "dynamic_axes": axes}
    torch.onnx.export(model, (torch.tensor(X),), path, dynamo=False, **names)
    first, second = convert.load(path).values()
    assert_close(second(first(X[:, :2])[0])[0], model(torch.tensor(X[:, :2])).detach().numpy())


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(7, 4, num_layers=2, bidirectional=True, proj_size=2)
        self.gru, self.tanh = nn.GRU(7, 4, bias=False), nn.RNN(7, 4)
        self.relu = nn.RNN(7, 4, nonlinearity="relu")
        self.lstm_cell, self.gru_cell = nn.LSTMCell(7, 4), nn.GRUCell(7, 4)
        self.tanh_cell, self.relu_cell = nn.RNNCell(7, 4), nn.RNNCell(7, 4, nonlinearity="relu")

    def forward(self, x):
        a, b, c, d = self.lstm(x)[0], self.gru(x)[0], self.tanh(x)[0], self.relu(x)[0]
        e, f = self.lstm_cell(x[0])[0], self.gru_cell(x[0])
        return a, b, c, d, e, f, self.tanh_cell(x[0]), self.relu_cell(x[0])


SAVERS = {
    "scripted": lambda model, path: torch.jit.script(model).save(str(path)),
    "traced": lambda model, path: torch.jit.trace(model, torch.tensor(X)).save(str(path)),
    "pickled": torch.save,
    "old format": lambda model, path: torch.save(model, path, _use_new_zipfile_serialization=False),
    "protocol 1": lambda model, path: torch.save(
        model, path, pickle_protocol=1, _use_new_zipfile_serialization=False
    ),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_whole_module(path, saver):
    SAVERS[saver](model := Zoo(), path)
    layers = convert.load(path)
    assert list(layers) == [name for name, _ in model.named_children()]
    for (name, layer), wanted in zip(layers.items(), model(torch.tensor(X)), strict=True):
        y = layer(X)[0]
        assert_close(y[0] if "cell" in name else y, wanted.detach().numpy())


@pytest.mark.parametrize("saver", SAVERS)
def test_layer_saved_alone(path, saver):
    SAVERS[saver](module := nn.RNN(7, 4, nonlinearity="relu"), path)
    assert_close(convert.load(path)[""](X), run_torch(module, X))


class OwnCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight_ih, self.weight_hh = (nn.Parameter(torch.ones(16, n)) for n in (7, 4))

    def forward(self, x):
        return x @ self.weight_ih.T


def doubled(module, inputs, outputs):
    return 2 * outputs[0], outputs[1]


def test_whole_module_that_may_compute_something_else(path):
    SAVERS["scripted"](OwnCell(), path)
    with pytest.raises(ValueError, match="OwnCell is not PyTorch's own LSTM"):
        convert.load(path)
    torch.save(OwnCell(), path)
    with pytest.warns(UserWarning, match="assumed that OwnCell computes"):
        convert.load(path)
    for saver in ("pickled", "protocol 1"):
        SAVERS[saver](changed(lambda m: m.register_forward_hook(doubled)), path)
        with pytest.raises(ValueError, match="hooks in _forward_hooks"):
            convert.load(path)
    torch.save(changed(lambda m: prune.random_unstructured(m, "weight_hh_l0", 0.5)), path)
    with pytest.raises(ValueError, match="reparametrised"):
        convert.load(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_torchscript_without_plain_weights(path):
    torch.jit.freeze(torch.jit.script(Model().eval())).save(str(path))
    with pytest.raises(ValueError, match="frozen"):
        convert.load(path)
    for saver in ("scripted", "pickled"):
        SAVERS[saver](torch.ao.quantization.quantize_dynamic(Model()), path)
        with pytest.raises(ValueError, match="quantised layers"):
            convert.load(path)


@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "old format"])
def test_code_in_a_checkpoint_does_not_run(path, as_zip):
    marker = path.with_name("marker")

    class MakesAFile:
        def __reduce__(self):
            return open, (str(marker), "w")

    checkpoint = Model().state_dict() | {"extra": MakesAFile()}
    torch.save(checkpoint, path, _use_new_zipfile_serialization=as_zip)
    check_model(convert.load(path), Model())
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


def test_numpy_arrays_in_a_checkpoint(path):
    torch.save({key: tensor.numpy() for key, tensor in Model().state_dict().items()}, path)
    check_model(convert.load(path), Model())


@dataclasses.dataclass
class Settings:
    weights: object = None


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("as_zip", [True, False], ids=["zip", "old format"])
def test_anything_may_stand_beside_the_weights(path, as_zip, protocol):
    model = Model()
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.tensor(X)).sum().backward()
    optimiser.step()
    extras = [
        *(nn.CrossEntropyLoss(torch.ones(3)), nn.ReLU, torch.tanh, torch.__version__, range(3)),
        *(collections.deque([0.5]), {1, 2}, os.getcwd, os.stat("."), Settings(), 2**200, 1j),
        *(optimiser, torch.optim.lr_scheduler.StepLR(optimiser, 1), torch.get_rng_state()),
        *(np.random.RandomState(0), np.array([{}]), torch.device("cuda"), torch.float8_e4m3fn),
        *(torch.ones(2).to(torch.float8_e4m3fn), torch.eye(2).to_sparse(), torch.ones(2) * 1j),
        *(torch.ones(2, device="meta"), torch.ones(0), torch.ones(2).untyped_storage()),
    ]
    checkpoint = {"model": model.state_dict()} | {f"extra{n}": v for n, v in enumerate(extras)}
    checkpoint["itself"] = checkpoint
    torch.save(checkpoint, path, pickle_protocol=protocol, _use_new_zipfile_serialization=as_zip)
    check_model(convert.load(path), model, "model.")


def test_state_dict_within_an_object(path):
    torch.save(Settings(Model().state_dict(keep_vars=True)), path)
    check_model(convert.load(path), Model(), "weights.")


def test_pickled_module_within_a_checkpoint(path):
    torch.save({"loss": nn.MSELoss(), "run": Settings(Model())}, path)
    check_model(convert.load(path), Model(), "run.weights.")


def test_checkpoint_without_checksums(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(Model().state_dict(), path)
    finally:
        torch.serialization.set_crc32_options(True)
    check_model(convert.load(path), Model())


def with_attribute(tensor):
    tensor.source = "pruned"
    return tensor


@pytest.mark.parametrize(
    "store",
    [
        with_attribute,
        lambda t: with_attribute(nn.Parameter(t)),
        lambda t: t.to_sparse(),
        lambda t: t.to_sparse_csr() if t.ndim == 2 else t,
        lambda t: torch.stack([-t, t], -1)[..., 1],
        lambda t: torch.complex(t, -t).conj().imag,  # A view that is marked as negated.
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_other_forms_of_tensor(path, store):
    torch.save({key: store(tensor) for key, tensor in Model().state_dict().items()}, path)
    check_model(convert.load(path), Model())


class Scaled(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: nn.GRU(7, 4, device="meta").state_dict(), "meta device"),
        (lambda: nn.GRU(7, 4).to(torch.float8_e4m3fn).state_dict(), "dequantise"),
        (lambda: torch.ao.quantization.quantize_dynamic(Model()).state_dict(), "quantised layers"),
        (lambda: {k: t.as_subclass(Scaled) for k, t in Model().state_dict().items()}, "Scaled"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_weights_that_are_not_plain_floats(path, build, cause):
    torch.save({"sound": Model().state_dict(), "other": build()}, path)
    with pytest.raises(ValueError, match=cause):
        convert.load(path)


@pytest.mark.parametrize("opset", [7, 8, 9])
@pytest.mark.filterwarnings("error:layer .*initial state")
def test_zero_state_of_an_old_onnx_export(path, opset):
    model = Model().eval()
    torch.onnx.export(model, (torch.tensor(X),), path, dynamo=False, opset_version=opset)
    *_, gru = convert.load(path).values()
    assert_close(gru(X), run_torch(model.blocks[0], X))


def subclass(base, method):
    return type("Custom", (base,), {method: lambda self, *arguments: None})(7, 4)


def changed(change):
    module = nn.GRU(7, 4)
    change(module)
    return module


def halve_bias(module, state_dict, prefix, metadata):
    state_dict[f"{prefix}bias_ih_l0"] = module.bias_ih_l0 / 2


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (subclass(nn.LSTM, "forward"), "Custom overrides forward"),
        (subclass(nn.GRUCell, "__call__"), "Custom overrides __call__"),
        (subclass(nn.GRU, "permute_hidden"), "Custom overrides permute_hidden"),
        (changed(lambda m: setattr(m, "forward", lambda x: x)), "GRU overrides forward"),
        (changed(lambda m: m.register_forward_hook(print)), "hooks in _forward_hooks"),
        (changed(lambda m: m.register_forward_pre_hook(print)), "hooks in _forward_pre_hooks"),
        (changed(lambda m: m.register_state_dict_post_hook(halve_bias)), "runs a bias_ih_l0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_subclasses_and_hooks_are_refused(module, cause):
    for source in (module, nn.Sequential(nn.ReLU(), module)):
        with pytest.raises(ValueError, match=cause):
            convert.from_torch(source)


def test_hook_on_every_module_is_refused():
    hook = nn.modules.module.register_module_forward_hook(print)
    with hook, pytest.raises(ValueError, match="every module has hooks"):
        convert.from_torch(nn.GRU(7, 4))


@pytest.mark.filterwarnings("error")
def test_subclass_that_computes_the_same_is_imported():
    class Initialised(nn.RNN):
        def __init__(self):
            super().__init__(7, 4, nonlinearity="relu")
            self.register_forward_hook(print).remove()

        def reset_parameters(self):
            for parameter in self.parameters():
                nn.init.normal_(parameter, std=0.3)

    module = Initialised()
    module.nonlinearity = "tanh"  # Too late: it goes on with ReLU.
    assert_close(convert.from_torch(module)(X), run_torch(module, X))


def test_custom_module_with_pytorchs_names_is_refused():
    module = nn.ParameterDict(nn.LSTMCell(7, 4).named_parameters())
    with pytest.raises(ValueError, match="ParameterDict is not PyTorch's own"):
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
