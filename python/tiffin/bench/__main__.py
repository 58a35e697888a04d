"""`tiffin bench` measures Tiffin and the hardware's limits on the same work."""

import sys
from functools import partial

from tiffin.bench import command
from tiffin.bench.compare.systems import Peers


def main() -> int:
    parser = command.table_parser(
        "tiffin bench",
        "Measures Tiffin and the hardware's limits on the same work, with servers of its own. For "
        "peers and single features, see `python -m benchmarks --help` in a checkout of the source.",
    )
    return command.run(partial(command.print_table, command.parse(parser), Peers()))


if __name__ == "__main__":
    sys.exit(main())
