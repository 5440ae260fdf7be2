import contextlib
import functools
import ipaddress
import subprocess
import sys
import time

import data_parallel as example
import jax
import numpy as np
import optax
import psutil
import pytest
from harness import kernels_called, kernels_in


def run_and_watch_sockets(*arguments):
    """Runs the example, and returns the (address, status) of each socket seen in its workers."""
    seen = set()
    deadline = time.monotonic() + 300
    with psutil.Popen([sys.executable, example.__file__, *arguments]) as launcher:
        while launcher.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                workers = launcher.children()
                if time.monotonic() > deadline:
                    for process in (*workers, launcher):
                        process.kill()
                    raise subprocess.TimeoutExpired(launcher.args, 300)
                for worker in workers:
                    for link in worker.net_connections("inet"):
                        seen |= {(end, link.status) for end in (link.laddr, link.raddr) if end}
            time.sleep(0.1)
    assert launcher.returncode == 0
    return seen


@pytest.mark.cpu
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_update_runs_on_the_kernel(cell):
    update = functools.partial(example.update, cell=cell)
    params = jax.eval_shape(lambda: example.init_model(cell))
    opt_state = jax.eval_shape(example.optimizer.init, params)
    called = kernels_called(update, params, opt_state, example.make_batch(0))
    assert called == {"forward", "backward"}


@pytest.mark.parametrize(
    "address, arguments, status",
    [
        ("127.0.1.1", [], 0),
        ("::1", [], 0),
        ("192.0.2.7", [], 2),
        ("192.0.2.7", ["--trust-network"], 0),
    ],
)
def test_it_leaves_loopback_only_when_asked(address, arguments, status, monkeypatch, capsys):
    monkeypatch.setattr(example.socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (address, 0))])
    monkeypatch.setattr(example, "launch", lambda: 0)
    monkeypatch.setattr(sys, "argv", ["data_parallel.py", *arguments])
    with pytest.raises(SystemExit) as stopped:
        example.main()
    assert stopped.value.code == status
    assert (f"may listen on {address}" in capsys.readouterr().err) == bool(status)


@pytest.mark.full
@pytest.mark.parametrize("cell, options", [("lstm", []), ("gru", ["--explicit"])])
def test_two_processes_on_loopback_train_as_one_device_does(cell, options, tmp_path):
    if example.exposed_addresses():
        pytest.skip("this host's name is not on loopback, so Gloo would listen on the network")
    seen = run_and_watch_sockets("--cell", cell, "--save", str(tmp_path), *options)
    # The coordinator listens, and so does Gloo in each process.
    assert len({end for end, status in seen if status == psutil.CONN_LISTEN}) >= 3
    for end, _ in seen:
        assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, end
    for process in range(example.NUM_PROCESSES):
        program = (tmp_path / f"program_{process}.txt").read_text()
        assert kernels_in(program) == {"forward", "backward"}
        assert "all-gather" not in program

    @jax.jit
    def update(params, opt_state, batch):
        loss, grads = jax.value_and_grad(example.loss_fn)(params, batch, cell)
        updates, opt_state = example.optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, (loss, grads)

    params = example.init_model(cell)
    opt_state, history = example.optimizer.init(params), []
    for step in range(example.UPDATES):
        params, opt_state, record = update(params, opt_state, example.make_batch(step))
        history.append(record)
    assert history[-1][0] < history[0][0] / 10

    for name, tree, atol in (("first_grads", history[0][1], 1e-6), ("params", params, 1e-3)):
        for process in range(example.NUM_PROCESSES):
            with np.load(tmp_path / f"{name}_{process}.npz") as saved:
                for got, expected in zip(saved.values(), jax.tree.leaves(tree), strict=True):
                    np.testing.assert_allclose(got, expected, atol=atol)
