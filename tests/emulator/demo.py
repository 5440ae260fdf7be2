"""With no GPU, takes the demo's first steps on the emulated GPU kernel, beside the scan."""

import shutil

import jax
import numpy as np
import pronouncing
import stress

import emulator

STEPS = 3


def losses(data, implementation):
    """Of some epochs of one batch each."""
    found, batch = [], pronouncing.Dataset(*(field[: stress.BATCH_SIZE] for field in data))
    options = {"epochs": STEPS, "implementation": implementation}
    stress.train(batch, on_steps=lambda _, loss: found.append(loss), **options)
    return found


def main():
    if not (emulator.can_run() and shutil.which(emulator.COMPILER)):
        return
    print("\nThere is no GPU here, so this CPU now emulates the GPU kernel for a few steps:")
    data = pronouncing.Dataset(*(field[::97] for field in pronouncing.load()[0]))
    with jax.default_matmul_precision("highest"):
        on_kernel, on_scan = (losses(data, one) for one in (emulator.BACKEND, "xla"))
    for step, (kernel, scan) in enumerate(zip(on_kernel, on_scan, strict=True), 1):
        print(f"  step {step}: loss {kernel:.5f} on the emulated GPU, {scan:.5f} on the scan")
    np.testing.assert_allclose(on_kernel, on_scan, rtol=1e-4)


if __name__ == "__main__":
    main()
