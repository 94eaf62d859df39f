"""Default fits whose values are in snapshots.json. Running this file records them again."""

import json
from pathlib import Path

from recorded_models import make_recorded_data

from pymode import modereg

SNAPSHOT_PATH = Path(__file__).with_name("snapshots.json")
# Each name maps to the row count, the formula and the options.
MODELS = {
    "linear": (400, "y ~ x * g + z", {}),
    "additive": (400, "y ~ x + s(z) + g", {"weights": "k"}),
    "kernel": (400, "y ~ x + s(z) + g", {"kernel": "gaussian"}),
    "log link": (400, "y ~ x + s(z) + g", {"link": "log"}),
    "random effect": (2_000, "y ~ x + s(z, by=g) + (1 | shop)", {}),
    "clusters": (400, "y ~ x + s(z) + g", {"groups": "shop"}),
    "series": (400, "series ~ x + s(z) + g", {"time": "t"}),
    "streamed": (35_000, "y ~ x + s(z) + g", {}),
}


def compute_snapshot(name):
    row_count, formula, options = MODELS[name]
    data = make_recorded_data(row_count)
    result = modereg(formula, data, **options)
    limits = result.predict(data[:4], "prediction")
    return {
        "params": result.params.tolist(),
        "bse": result.bse.tolist(),
        **{column: limits[column].tolist() for column in limits},
        "width": result.spread.predict(data[:4]).tolist(),
        "edf": [result.edf],
    }


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(compute_snapshot(name))}" for name in MODELS]
    SNAPSHOT_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
