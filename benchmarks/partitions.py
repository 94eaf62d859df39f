"""A Parquet data set that is larger than the memory used, fitted through Dask on two threads.

`--rows` sets its size. Another process writes the files to a temporary directory, so that doing so
does not count toward the peak memory.
"""

import resource
import tempfile
from multiprocessing import get_context

import dask.dataframe as dd
import numpy as np
import pandas as pd
from common import compute_rms, parse_arguments, print_table, time_call
from dask.callbacks import Callback

from pymode import modereg

FORMULA = "y ~ s(x) + z + C(g)"
PARTITION_ROW_COUNT = 1_000_000
TEST_SEED = 10**6
TEST_ROW_COUNT = 10_000


def draw_partition(seed):
    rng = np.random.default_rng(seed)
    x, z = rng.random((2, PARTITION_ROW_COUNT))
    g = rng.integers(20, size=PARTITION_ROW_COUNT)
    mode = np.sin(6 * x) + z + g / 10
    y = mode + (0.2 + 0.2 * x) * (rng.gamma(3, size=len(x)) - 2)
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "mode": mode})


def write_partitions(directory, partition_count):
    for index in range(partition_count):
        draw_partition(seed=index).drop(columns="mode").to_parquet(f"{directory}/{index}.parquet")


def main():
    row_count = int(parse_arguments(__doc__, sample_count=0, rows=[100_000_000]).rows[0])
    pass_count = 0

    def count_pass(graph):
        nonlocal pass_count
        pass_count += 1

    with tempfile.TemporaryDirectory() as directory:
        writer = get_context("spawn").Process(
            target=write_partitions, args=(directory, row_count // PARTITION_ROW_COUNT)
        )
        writer.start()
        writer.join()
        with Callback(start=count_pass):
            result, seconds = time_call(lambda: modereg(FORMULA, dd.read_parquet(directory)))
    test_data = draw_partition(TEST_SEED)[:TEST_ROW_COUNT]
    band = result.predict(test_data, "confidence")
    peak_kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    scores = {
        "s": seconds,
        "peak MB": f"{peak_kilobytes / 1e3:.0f}",
        "passes": pass_count,
        "error": compute_rms(band.fit - test_data["mode"]),
        "covered": test_data["mode"].between(band.lower, band.upper).mean(),
    }
    print_table(FORMULA, {f"{row_count:,} rows": scores})


if __name__ == "__main__":
    main()
