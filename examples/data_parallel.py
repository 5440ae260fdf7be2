"""Data-parallel training over two processes on this machine, through `jax.distributed`.

    python examples/data_parallel.py [--cell CELL] [--explicit] [--save FOLDER] [--trust-network]

Each process holds half of every batch and a copy of the parameters. Under plain `jit` each runs the
kernel on its half, and the gradients are summed across processes. Every socket stays on loopback,
unless `--trust-network` allows otherwise. On a cluster, replace `join` and `launch` by a plain
`jax.distributed.initialize()`.
"""

import argparse
import functools
import ipaddress
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jseq

LOOPBACK = "127.0.0.1"
NUM_PROCESSES = 2
STEPS, BATCH_SIZE, HIDDEN_SIZE = 12, 32, 16
UPDATES = 100

Params = dict[str, Any]
Batch = tuple[Any, Any, Any]  # x [B, T, 1], lengths [B], targets [B]

optimizer = optax.adam(2e-2)


def make_batch(seed: int) -> Batch:
    """Rows of different lengths, whose target is the sum of their real steps."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-0.5, 0.5, (BATCH_SIZE, STEPS, 1)).astype(np.float32)
    lengths = rng.integers(1, STEPS + 1, BATCH_SIZE, np.int32)
    return x, lengths, np.sum(x[..., 0], axis=1, where=np.arange(STEPS) < lengths[:, None])


def init_model(cell: str) -> Params:
    """The same key in every process, so that all start from the same parameters."""
    cell_key, head_key = jax.random.split(jax.random.key(0))
    init = {"lstm": jseq.init_lstm, "gru": jseq.init_gru}[cell]
    return {
        "cells": init(cell_key, 1, HIDDEN_SIZE),
        "head": jax.random.normal(head_key, (HIDDEN_SIZE,)) / HIDDEN_SIZE**0.5,
    }


def loss_fn(params: Params, batch: Batch, cell: str) -> jax.Array:
    x, lengths, targets = batch
    run = {"lstm": jseq.lstm, "gru": jseq.gru}[cell]
    _, state = run(params["cells"], x, lengths=lengths, batch_first=True)
    h = state[0] if cell == "lstm" else state
    return jnp.mean((h[0] @ params["head"] - targets) ** 2)


@functools.partial(jax.jit, static_argnames="cell")
def update(params: Params, opt_state: optax.OptState, batch: Batch, cell: str) -> tuple:
    """The same as for one device: the batch's sharding says how the work is divided."""
    loss, grads = jax.value_and_grad(loss_fn)(params, batch, cell)
    updates, opt_state = optimizer.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss, grads


def train(cell: str, axis_type: AxisType, save: Path | None) -> None:
    """What each process runs."""
    process = jax.process_index()
    mesh = Mesh(jax.devices(), ("batch",), axis_types=(axis_type,))

    def distribute(local: Any, *axes: str) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_process_local_data(sharding, local)

    initial = init_model(cell)
    params, opt_state = distribute(jax.device_get((initial, optimizer.init(initial))))
    for step in range(UPDATES):
        own_rows = tuple(np.split(a, NUM_PROCESSES)[process] for a in make_batch(step))
        batch = distribute(own_rows, "batch")
        with jax.set_mesh(mesh):
            params, opt_state, loss, grads = update(params, opt_state, batch, cell)
        loss = float(loss)
        if step == 0:
            first_grads = jax.device_get(grads)
        if process == 0 and step % 20 == 0:
            print(f"  update {step:3}  loss {loss:.4f}", flush=True)

    alone = jax.jit(jax.grad(loss_fn), static_argnums=2)(initial, make_batch(0), cell)
    gaps = jax.tree.map(lambda a, b: np.abs(a - b).max(), first_grads, jax.device_get(alone))
    gap = max(jax.tree.leaves(gaps))
    print(f"Process {process}: the first gradient is within {gap:.0e} of one device's.", flush=True)
    if save:
        save.mkdir(parents=True, exist_ok=True)
        for name, tree in (("first_grads", first_grads), ("params", params)):
            np.savez(save / f"{name}_{process}.npz", *jax.tree.leaves(tree))
        with jax.set_mesh(mesh):
            program = update.lower(params, opt_state, batch, cell).compile()
        (save / f"program_{process}.txt").write_text(program.as_text())


def exposed_addresses() -> list[str]:
    """Where other machines could reach Gloo, which carries the collectives.

    It listens on an address of the host's name, and JAX has no setting for that.
    """
    try:
        found = socket.getaddrinfo(socket.gethostname(), None)
    except socket.gaierror:
        sys.exit(f"Gloo needs an address for this host's name, {socket.gethostname()!r}.")
    addresses = {ipaddress.ip_address(address[0]) for *_, address in found}
    return sorted(str(address) for address in addresses if not address.is_loopback)


def join(process_id: int, port: int) -> None:
    """Joins the other processes, with the coordinator on loopback."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        coordinator_address=f"{LOOPBACK}:{port}",
        coordinator_bind_address=f"{LOOPBACK}:{port}",  # the default is every address
        num_processes=NUM_PROCESSES,
        process_id=process_id,
        cluster_detection_method="deactivate",  # it may ask a cloud's metadata server
        initialization_timeout=120,
    )


def launch() -> int:
    """Runs this script once per process. If one fails, the others are stopped."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic through a proxy.
    env = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    command = [sys.executable, *sys.argv, f"--port={port}"]
    workers = [
        subprocess.Popen([*command, f"--process-id={index}"], env=env)
        for index in range(NUM_PROCESSES)
    ]
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cell", choices=("lstm", "gru"), default="lstm")
    parser.add_argument("--explicit", action="store_true", help="put shardings in the types")
    parser.add_argument("--save", type=Path, help="a folder for each process's results")
    parser.add_argument("--trust-network", action="store_true", help="let Gloo listen off loopback")
    parser.add_argument("--process-id", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.process_id is None:
        if not args.trust_network and (exposed := exposed_addresses()):
            parser.error(
                f"Gloo may listen on {', '.join(exposed)}, with no authentication. Pass "
                f"--trust-network, or map this host's name to {LOOPBACK} in /etc/hosts."
            )
        print(f"Training one {args.cell.upper()} over {NUM_PROCESSES} processes.", flush=True)
        sys.exit(launch())
    join(args.process_id, args.port)
    train(args.cell, AxisType.Explicit if args.explicit else AxisType.Auto, args.save)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
