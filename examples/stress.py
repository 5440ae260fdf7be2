"""Learn which syllable of an English word is stressed, from its spelling alone.

    python examples/stress.py [WORD ...]

A bidirectional LSTM reads the letters, and its two final states choose the syllable.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pronouncing
from pronouncing import NUM_CLASSES, NUM_LETTERS, Dataset
from tqdm import tqdm

import jseq

EMBEDDING_SIZE = 32
HIDDEN_SIZE = 64
BATCH_SIZE = 256
LEARNING_RATE = 5e-3
EPOCHS = 5
STEPS_PER_REPORT = 16

SYLLABLES = ("1st", "2nd", "3rd", "later")
SAMPLE_WORDS = ("elephant", "millennium", "photographers", "possibility", "extravaganza", "jaxify")

Params = dict[str, Any]

# One vector for all the weights, which leaves XLA fewer loops to compile.
optimizer = optax.flatten(optax.adam(LEARNING_RATE))


def init_model(rng: np.random.Generator) -> Params:
    """Random weights, drawn by NumPy: compiling JAX's generator takes longer than an epoch."""

    def uniform(key: Any, shape: tuple[int, int], dtype: Any = np.float32) -> np.ndarray:
        return rng.uniform(-1, 1, shape).astype(dtype) / HIDDEN_SIZE**0.5

    initializers = {"kernel_init": uniform, "recurrent_kernel_init": uniform}
    lstm = jseq.init_lstm(
        jax.random.key(0), EMBEDDING_SIZE, HIDDEN_SIZE, bidirectional=True, **initializers
    )
    return {
        "embedding": rng.standard_normal((NUM_LETTERS, EMBEDDING_SIZE), np.float32),
        "lstm": lstm,
        "kernel": uniform(None, (2 * HIDDEN_SIZE, NUM_CLASSES)),
        "bias": np.zeros(NUM_CLASSES, np.float32),
    }


@functools.partial(jax.jit, static_argnames="implementation")
def logits(
    params: Params, letters: jax.Array, lengths: jax.Array, implementation: str | None = None
) -> jax.Array:
    """Scores `[B, 4]` for letters `[B, T]`."""
    x = params["embedding"][letters.T]
    _, (h, _) = jseq.lstm(params["lstm"], x, lengths=lengths, implementation=implementation)
    return jnp.concatenate([h[0], h[1]], axis=-1) @ params["kernel"] + params["bias"]


@functools.partial(jax.jit, static_argnames="implementation")
def _train_steps(
    params: Params,
    opt_state: optax.OptState,
    arrays: tuple[jax.Array, jax.Array, jax.Array],
    batches: jax.Array,
    start: int,
    stop: int,
    implementation: str | None,
) -> tuple[Params, optax.OptState, jax.Array]:
    """Steps through `batches[start:stop]`. The bounds are traced, so this compiles once."""

    def loss_fn(params: Params, rows: jax.Array) -> jax.Array:
        letters, lengths, labels = (array[rows] for array in arrays)
        scores = logits(params, letters, lengths, implementation)
        return optax.softmax_cross_entropy(scores, jax.nn.one_hot(labels, NUM_CLASSES)).mean()

    def step(index: jax.Array, carry: tuple) -> tuple:
        params, opt_state, total = carry
        loss, grads = jax.value_and_grad(loss_fn)(params, batches[index])
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, total + loss

    params, opt_state, total = jax.lax.fori_loop(start, stop, step, (params, opt_state, 0.0))
    return params, opt_state, total / (stop - start)


def train(
    data: Dataset,
    *,
    epochs: int = EPOCHS,
    seed: int = 0,
    implementation: str | None = None,
    on_steps: Callable[[int, float], None] = lambda count, loss: None,
    on_epoch: Callable[[int, Params], None] = lambda epoch, params: None,
) -> Params:
    """Trains a new model. Each epoch takes as many full batches as a fresh shuffle gives.

    `on_steps(count, mean_loss)` is called after every few steps, `on_epoch(epoch, params)` after
    each epoch, counted from 1.
    """
    rng = np.random.default_rng(seed)
    params = jax.device_put(init_model(rng))
    opt_state = jax.jit(optimizer.init)(params)
    arrays = jax.device_put((data.letters, data.lengths, data.labels))
    steps = len(data.words) // BATCH_SIZE
    if steps == 0:
        raise ValueError(f"training needs at least {BATCH_SIZE} words, got {len(data.words)}")
    for epoch in range(1, epochs + 1):
        order = rng.permutation(len(data.words))[: steps * BATCH_SIZE]
        batches = order.reshape(steps, BATCH_SIZE)
        # Longest first within each batch, so that the rows still running lie together in memory.
        batches = jax.device_put(np.take_along_axis(batches, np.argsort(-data.lengths[batches]), 1))
        for start in range(0, steps, STEPS_PER_REPORT):
            stop = min(start + STEPS_PER_REPORT, steps)
            params, opt_state, loss = _train_steps(
                params, opt_state, arrays, batches, start, stop, implementation
            )
            on_steps(stop - start, float(loss))
        on_epoch(epoch, params)
    return params


def predict(
    params: Params, letters: np.ndarray, lengths: np.ndarray, implementation: str | None = None
) -> np.ndarray:
    """Probabilities `[N, 4]` that each word's stress is on each syllable."""
    # Empty words fill the last batch, so that every batch has the same shape.
    count, spare = len(letters), -len(letters) % BATCH_SIZE
    letters = np.pad(letters, ((0, spare), (0, 0))).reshape(-1, BATCH_SIZE, letters.shape[1])
    lengths = np.pad(lengths, (0, spare)).reshape(-1, BATCH_SIZE)
    scores = [
        logits(params, *batch, implementation) for batch in zip(letters, lengths, strict=True)
    ]
    return np.asarray(jax.nn.softmax(np.concatenate(scores)[:count]))


def accuracy(params: Params, data: Dataset, implementation: str | None = None) -> float:
    guesses = predict(params, data.letters, data.lengths, implementation).argmax(axis=-1)
    return float(np.mean(guesses == data.labels))


def choose_implementation() -> str | None:
    """Names the kernel, which on a GPU is not the default, if this device can run it."""
    params, words = init_model(np.random.default_rng(0)), np.zeros((BATCH_SIZE, 2), np.int32)
    device = jax.devices()[0].device_kind
    try:
        logits.lower(params, words, words[:, 0], "native")
    except NotImplementedError as reason:
        print(f"It runs on the scan on this {device}. {reason}")
        return None
    print(f"It runs on jseq's kernel for this {device}.")
    return "native"


def train_with_progress(
    train_set: Dataset, test_set: Dataset, epochs: int, implementation: str | None
) -> Params:
    total = epochs * (len(train_set.words) // BATCH_SIZE)
    layout = "  {percentage:3.0f}% |{bar:30}| {elapsed}<{remaining}{postfix}"
    # In a log file, redraw seldom.
    interval = 0.1 if sys.stderr.isatty() else 10
    with tqdm(total=total, bar_format=layout, mininterval=interval, leave=False) as bar:

        def on_steps(count: int, loss: float) -> None:
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            bar.update(count)

        def on_epoch(epoch: int, params: Params) -> None:
            score = accuracy(params, test_set, implementation)
            bar.write(f"  epoch {epoch}: {score:.1%} of held-out words right")

        callbacks = {"on_steps": on_steps, "on_epoch": on_epoch}
        return train(train_set, epochs=epochs, implementation=implementation, **callbacks)


def show_words(params: Params, words: Sequence[str], train_set: Dataset, test_set: Dataset) -> None:
    dictionary = {
        word: f"{SYLLABLES[label]} ({part})"
        for data, part in ((train_set, "trained on"), (test_set, "held out"))
        for word, label in zip(data.words, data.labels, strict=True)
    }
    width = max(len(word) for word in (*words, "word"))
    print(f"\n  {'word':{width}}  stress  {'confidence':15}  dictionary")
    for word, chances in zip(words, predict(params, *pronouncing.encode(words)), strict=True):
        confidence = float(chances.max())
        print(
            f"  {word:{width}}  {SYLLABLES[chances.argmax()]:6}  "
            f"{'#' * round(10 * confidence):.<10} {confidence:4.0%}  {dictionary.get(word, '-')}"
        )


def show_speed(params: Params, data: Dataset) -> None:
    print(f"\nPredicting the held-out words on {jax.default_backend()}, {BATCH_SIZE} at a time:")
    in_int8 = params | {"lstm": jseq.prepare(params["lstm"], dtype="int8")}
    ways = {"xla": (params, "xla"), "native": (params, "native"), "int8": (in_int8, None)}
    for name, (model, implementation) in ways.items():
        try:
            score = accuracy(model, data, implementation)  # also compiles
        except NotImplementedError as reason:
            print(f"  {name:6}  unavailable: {reason}")
            continue
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            predict(model, data.letters, data.lengths, implementation)
            seconds.append(time.perf_counter() - start)
        speed = len(data.words) / min(seconds)
        print(f"  {name:6}  {speed:9,.0f} words per second, {score:.1%} right")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", type=str.lower, metavar="WORD", help="words to try")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be 1 or more, got {args.epochs}")
    try:
        pronouncing.encode(args.words)  # a typing error should not wait for the training
        train_set, test_set = pronouncing.load()
    except (ValueError, FileNotFoundError) as error:
        parser.error(str(error))

    print(f"Which syllable of an English word is stressed?\n{pronouncing.CREDIT}\n")
    print(f"Training a bidirectional LSTM on the spelling of {len(train_set.words):,} words.")
    implementation = choose_implementation()
    print(
        f"Always answering 'the first' gets {np.mean(test_set.labels == 0):.1%} "
        f"of the {len(test_set.words):,} held out.",
        flush=True,
    )
    start = time.perf_counter()
    params = train_with_progress(train_set, test_set, args.epochs, implementation)
    print(f"Trained in {time.perf_counter() - start:.1f} s, compilation and testing included.")
    show_speed(params, test_set)
    show_words(params, args.words or SAMPLE_WORDS, train_set, test_set)


if __name__ == "__main__":
    main()
