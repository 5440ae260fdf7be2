"""`python -m jseq.convert FILE` lists the recurrent layers of a saved model."""

import argparse
import sys

from jseq.convert.common.found import settle_layer
from jseq.convert.imported import summarise
from jseq.convert.loading import open_layers


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jseq.convert", description="List the recurrent layers of a saved model."
    )
    parser.add_argument("file", help="a safetensors, npz, PyTorch, ONNX, Keras or MindSpore file")
    try:
        with open_layers(parser.parse_args(arguments).file) as found:
            for name, read in found.items():
                try:
                    layer, notes = settle_layer(read, {})
                except ValueError as error:
                    print(f"{name!r}: not imported: {error}")
                else:
                    print(f"{name!r}: {summarise(layer)}", *notes, sep="\n    ")
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
