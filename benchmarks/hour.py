"""A person's hour through the gateway and on the bare engine. Run: make bench-hour [ARGS=...]

Each figure is the tokens that the engine read through the gateway, over those that it read alone.
The arguments are the number of seeds, and then any names from `SET_UPS`.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from llama_gateway.cli.tables import print_table
from tests.support import resources, workloads
from tests.support.differential import SET_UPS, read_by_bare_engine, read_through_gateway


def ratio(seed, set_up):
    with tempfile.TemporaryDirectory() as folder:
        hour = (Path(folder), workloads.hour(seed), resources.model("mtp"), "", set_up)
        return read_through_gateway(*hour) / read_by_bare_engine(*hour)


def main(seeds, *set_ups):
    rows = []
    for set_up in set_ups or SET_UPS:
        ratios = {seed: ratio(seed, set_up) for seed in range(int(seeds))}
        worst, mean = max(ratios, key=ratios.get), statistics.mean(ratios.values())
        rows.append(
            {"": set_up, "mean": f"{mean:.3f}", "worst": f"{ratios[worst]:.3f}", "its seed": worst}
        )
        print(rows[-1])
    print_table(rows)


if __name__ == "__main__":
    main(*sys.argv[1:] or [20])
