"""`python -m jseq.convert FILE` lists the recurrent layers of a saved model."""

import argparse
import sys

from jseq.convert.formats import KNOWN_FORMATS
from jseq.convert.imported import summarise
from jseq.convert.loading import open_layers


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m jseq.convert", description="List the recurrent layers of a saved model."
    )
    parser.add_argument("file", help=f"a {KNOWN_FORMATS}")
    try:
        with open_layers(parser.parse_args(arguments).file) as found:
            for name, read in found.items():
                try:
                    layer, notes = read().settle({})
                except ValueError as error:
                    print(f"{name!r}: not imported: {error}")
                else:
                    print(f"{name!r}: {summarise(layer)}", *notes, sep="\n    ")
    except (ValueError, ImportError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
