"""Run the tables of docs/from-r.md in R and in pymode, under normal noise.

It needs R with every package that they name. The part `models` gives the RMS difference between
the two fits, divided by the residuals' standard deviation. The part `results` prints both outputs.
"""

import re
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
from common import compute_rms, parse_arguments, print_table, run_parts, run_r

import pymode

PAGE_PATH = Path(__file__).resolve().parents[1] / "docs/from-r.md"
TABLE_ROW_PATTERN = re.compile(r"^\| (\w+) \| (`.*`) \| (`.*`) \|$", re.MULTILINE)
CONVERT_FACTORS = "d[c('g', 'firm', 'year')] <- lapply(d[c('g', 'firm', 'year')], factor)"
ROW_COUNT = 1_500
FIRM_COUNT = 30


def draw_sample():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(-1, 1, (ROW_COUNT, 4)), columns=["x", "z", "a", "b"])
    g = rng.integers(3, size=ROW_COUNT)
    firm = rng.integers(FIRM_COUNT, size=ROW_COUNT)
    year = rng.integers(4, size=ROW_COUNT)
    firm_effects = rng.normal(0, 0.4, FIRM_COUNT)
    mean = 10 + data.x * (1 + g / 4) + g / 4 + np.sin(np.pi * data.a) / 3 + firm_effects[firm]
    y = mean + rng.normal(size=ROW_COUNT)
    t = rng.uniform(0.95, 1.05, ROW_COUNT)
    return data.assign(y=y, t=t, g=np.array(["a", "b", "c"])[g], firm=firm, year=year)


def extract_calls(cell):
    return re.findall("`(.*?)`", cell.replace(r"\|", "|"))


def iter_calls(heading):
    """Yield the R setup code, the R call and the pymode call of each pair under `heading`."""
    section = PAGE_PATH.read_text(encoding="utf-8").split(f"## {heading}\n")[1].split("\n## ")[0]
    for package, r_cell, python_cell in TABLE_ROW_PATTERN.findall(section):
        r_setup = f"suppressMessages(library({package})); {CONVERT_FACTORS}"
        pairs = zip(extract_calls(r_cell), extract_calls(python_cell), strict=True)
        for r_call, python_call in pairs:
            yield r_setup, r_call, python_call


def compare_models(args):
    data = draw_sample()
    table = {}
    for r_setup, r_call, python_call in iter_calls("Models"):
        code = f"{r_setup}; out <- data.frame(fit=as.matrix(fitted({r_call}))[, 1])"
        r_fitted = run_r(code, data).fit
        result = eval(python_call, vars(pymode) | {"d": data})
        difference = compute_rms(result.fittedvalues - r_fitted) / result.resid.std()
        table[r_call.replace("|", r"\|")] = {"gap": difference}
    print_table("model", table)


def compare_results(args):
    data = draw_sample()
    result = pymode.modereg("y ~ x * g", data)
    variables = {"pymode": pymode, "d": data, "new": data[:3], "res": result}
    for r_setup, r_call, python_call in iter_calls("Results"):
        code = (
            f"{r_setup}; pdf(NULL); options(max.print=40); new <- d[1:3, ]; m <- lm(y ~ x * g, d); "
            f"out <- data.frame(text=c('.', capture.output(print({r_call}))))"
        )
        print(f"\n> {r_call}", *run_r(code, data).text.dropna()[1:], sep="\n")
        print(f">>> {python_call}\n{eval(python_call, vars(pymode) | variables)}")


def main():
    args = parse_arguments(__doc__, sample_count=0)
    pd.set_option("display.width", 200, "display.max_columns", 20, "display.max_rows", 6)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):  # some calls write files
        run_parts(args, {"models": compare_models, "results": compare_results})


if __name__ == "__main__":
    main()
