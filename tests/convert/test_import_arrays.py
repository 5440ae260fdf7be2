"""Importers given arrays in memory: picking a layer, and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_close, assert_same, run_python
from saved_models import FLAX_DEFAULTS, Vector, torch_weights

from jseq import convert

TWO_LAYERS = torch_weights("lstm.") | torch_weights("lstm2.", gates=3)


@pytest.mark.parametrize(
    ("prefix", "kind"), [("lstm", "lstm"), ("lstm.", "lstm"), ("lstm2", "gru")]
)
def test_prefix_picks_a_layer(prefix, kind):
    assert convert.from_torch(TWO_LAYERS, prefix=prefix).kind == kind


@pytest.mark.parametrize("prefix", ["", "lst"])
def test_several_layers_need_a_prefix(prefix):
    with pytest.raises(ValueError, match=r"\['lstm', 'lstm2'\]"):
        convert.from_torch(TWO_LAYERS, prefix=prefix)


def test_twelve_layers_keep_their_numbers():
    weights = {
        f"weight_{link}_l{n}": np.full((12, 3), n, np.float32)
        for n in sorted(range(12), key=str)
        for link in ("ih", "hh")
    }
    params = convert.from_torch(weights).params
    assert [int(params[f"l{n}"]["kernel"][0, 0]) for n in range(12)] == list(range(12))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_biases_are_added_in_float32(dtype):
    weights = {key: array.astype(dtype) for key, array in torch_weights().items()}
    wanted = np.float32(weights["bias_ih_l0"]) + np.float32(weights["bias_hh_l0"])
    assert_same(convert.from_torch(weights).params["l0"]["bias"], wanted)


@pytest.mark.parametrize(
    ("importer", "name"),
    [(convert.from_haiku, "haiku/gru"), (convert.from_torch, "torch/gru_bi_lengths")],
)
def test_source_is_left_untouched(importer, name):
    weights = Vector(name).weights
    importer(weights)
    assert_same(weights, Vector(name).weights)


def test_one_cell_may_serve_both_flax_directions():
    weights = Vector("flax_nnx/GRUCell").weights
    params = convert.from_flax(
        {"forward_rnn": weights, "backward_rnn": weights}, **FLAX_DEFAULTS
    ).params
    assert_same(params["l0"], params["l0_reverse"])


def test_bare_keras_weights_state_what_was_assumed():
    vector = Vector("keras/lstm")
    with pytest.warns(UserWarning, match="activation=tanh, gate_activation=sigmoid, reverse=False"):
        vector.check(convert.from_keras(vector.keras_weights()))


def test_flax_simple_cell_states_its_activation():
    with pytest.warns(UserWarning, match="activation=tanh") as caught:
        convert.from_flax(Vector("flax_linen/SimpleCell").weights)
    assert caught[0].filename == __file__


def test_call_overrides_options():
    layer = convert.from_torch(torch_weights(gates=1), nonlinearity="relu")
    x = np.ones((2, 1, 7), np.float32)
    same = convert.from_torch(torch_weights(gates=1), nonlinearity="tanh")
    assert layer.options == {"activation": jax.nn.relu}
    assert_close(layer(x, activation=jnp.tanh), same(x))


def without(name):
    return {key: array for key, array in torch_weights().items() if key != name}


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"fc.weight": ones(2, 2)}, "no recurrent layer"),
        (torch_weights(gates=1), "nonlinearity"),
        (torch_weights(gates=2), "not to 4"),
        (without("bias_hh_l0"), "bias_hh_l0 is missing"),
        (without("weight_ih_l0"), "weight_ih_l0 is missing"),
        (torch_weights() | {"weight_ih_l0": ones(8, 7)}, "does not fit"),
        (torch_weights() | {"weight_ih_l0": np.ones((12, 7), np.int8)}, "dequantise"),
        (torch_weights() | {"bias_ih_l0": ones(2, 12)}, "must be a vector"),
        (torch_weights() | {"weight_hh_l0_raw": ones(12, 3)}, "reparametrised"),
        (torch_weights() | {"weight_ih_l2": ones(12, 3), "weight_hh_l2": ones(12, 3)}, "l[12]"),
        ({"rnn._all_weight_values.0.param": ones(1)}, "quantised"),
    ],
)
def test_bad_state_dict(weights, cause):
    with pytest.raises(ValueError, match=cause):
        convert.from_torch(weights)


@pytest.mark.parametrize(
    ("importer", "weights", "extra"),
    [
        (convert.from_torch, torch_weights("cell."), "cell.norm.weight"),
        (convert.from_flax, Vector("flax_linen/LSTMCell").weights, "cell/LayerNorm_0/scale"),
        (convert.from_torch, torch_weights(), "norm.weight"),
        (convert.from_haiku, Vector("haiku/lstm").weights, "lstm/layer_norm/scale"),
    ],
)
def test_custom_cell_with_more_weights_is_refused(importer, weights, extra):
    with pytest.raises(ValueError, match=rf"holds \['{extra}'\]"):
        importer(weights | {extra: ones(12)})


def test_layer_with_no_name_may_stand_beside_a_head():
    with pytest.warns(UserWarning, match=r"ignored \['head'\]"):
        convert.from_torch(torch_weights() | {"head": ones(5, 3)})


@pytest.mark.parametrize(
    "original",
    [
        *("rnn.weight_hh_l0_raw", "rnn.weight_hh_l0", "rnn.raw_weight_hh_l0", "rnn.weight_hh_l0_v"),
        *("rnn.raw_weights.weight_hh_l0", "rnn.module_weight_hh_l0_raw", "rnn.weight_hh_l0raw"),
        *("rnn.module.weight_hh_l0_orig", "rnn.module.raw_weight_hh_l0"),
        *("rnn.parametrizations.weight_hh_l0.original", "rnn.raw_weights.0"),
    ],
)
def test_layer_whose_true_weight_lies_elsewhere_is_refused(original):
    weights = torch_weights("rnn.module.") | torch_weights("other.") | {original: ones(12, 3)}
    with pytest.raises(ValueError, match="weight drop"):
        convert.from_torch(weights, prefix="rnn.module")
    assert convert.from_torch(weights, prefix="other").kind == "lstm"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: convert.from_torch(torch_weights(), nonlinearity="relu"), "not an option"),
        (lambda: convert.from_torch(torch_weights(gates=1), nonlinearity="rel"), "one of tanh"),
        (lambda: convert.from_megengine(ones(12, 12), input_size=8, hidden_size=3), "156 weights"),
        (lambda: convert.from_megengine(ones(12, 12), input_size=7, hidden_size=0), "positive"),
        (lambda: convert.from_keras([ones(7, 9), ones(3, 9)]), "reset_after"),
        (lambda: convert.from_keras([ones(7, 12), ones(3, 12), ones(5)]), "bias must have"),
        (lambda: convert.from_keras([ones(7, 12)] * 5), "5 weights"),
        (lambda: convert.from_keras([ones(3, 3, 2, 8)] * 2), "ConvLSTM"),
        (
            lambda: convert.from_keras([ones(3, 12)] * 2, gate_activation="hard_sigmoid"),
            "keras2_hard_sigmoid, keras3_hard_sigmoid",
        ),
        (
            lambda: convert.from_flax(
                {f"{k}/kernel": ones(3, 3) for k in ("if", "in", "hf", "hn")}
            ),
            "MGUCell",
        ),
        (lambda: convert.from_haiku({"linear": {"w": ones(9, 12)}}), "no recurrent layer"),
        (lambda: convert.from_equinox({"weight_hh": ones(3, 3)}), "only LSTM and GRU"),
        (lambda: convert.Imported("LSTM", {}, {}), "kind must be"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize(
    "framework", ["torch", "mindspore", "keras", "flax", "haiku", "equinox", "onnx"]
)
def test_a_path_is_not_a_model(framework):
    with pytest.raises(TypeError, match="got str"):
        getattr(convert, f"from_{framework}")("model.bin")


def test_a_tree_that_holds_itself_ends():
    tree = {}
    tree["self"] = tree
    with pytest.raises(ValueError, match="deeper than the limit"):
        convert.from_torch(tree)


def test_a_tree_that_repeats_itself_ends():
    tree = dict.fromkeys(range(50_000))
    for _ in range(40):
        tree = {"a": tree, "b": tree}
    with pytest.raises(ValueError, match="repeats over"):
        convert.from_torch(tree)


def test_arrays_in_memory_need_no_optional_library():
    run_python(
        "-c",
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'onnx', 'h5py', 'safetensors', 'keras']))\n"
        "import numpy as np, jseq\n"
        "layer = jseq.convert.from_keras([np.ones((7, 12)), np.ones((3, 12))])\n"
        "assert jseq.convert.from_torch(jseq.convert.to_torch(layer.params)).kind == 'lstm'\n"
        "assert 'flax' not in sys.modules",
    )


@pytest.mark.parametrize("neighbour", ["raw_proj.weight", "fc_raw.bias", "orig_head.0.weight"])
def test_module_named_raw_is_no_original(neighbour):
    array = ones(12) if neighbour.endswith("bias") else ones(12, 3)
    assert convert.from_torch(torch_weights("rnn.") | {neighbour: array}).kind == "lstm"


def test_scalar_within_a_cell_is_refused_unless_it_counts():
    weights = torch_weights("rnn.") | {"rnn.step": np.array(3)}
    assert convert.from_torch(weights).kind == "lstm"
    with pytest.raises(ValueError, match=r"holds \['rnn.gain'\]"):
        convert.from_torch(weights | {"rnn.gain": np.array(0.5)})
