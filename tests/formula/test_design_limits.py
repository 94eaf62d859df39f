"""Designs with too many columns are refused before they are built."""

import dask.dataframe as dd
import pandas as pd
import pytest
from synthetic_data import make_level_data

from pymode import modereg
from pymode.data import source
from pymode.formula.stateful import StatefulTransform


def to_dask(data):
    return dd.from_pandas(data, npartitions=2)


def test_fewer_rows_than_columns_is_refused(additive_data):
    with pytest.raises(ValueError, match="3 usable rows for 4 unpenalised columns"):
        modereg("y ~ x + z + w", additive_data[:3])


def test_oversized_design_is_refused_before_allocation(rng):
    data = pd.DataFrame({"y": rng.random(200_000), "id": rng.integers(4000, size=200_000)})
    with pytest.raises(ValueError, match=r"4,000 of them from C\(id\)"):
        modereg("y ~ C(id)", data)


@pytest.mark.parametrize("convert", [pd.DataFrame, to_dask])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ poly(x, 6000)", {}),
        ("y ~ poly(center(x), degree=6000, raw=TRUE)[:, :2]", {}),
        ("y ~ bs(x, 6000)", {}),
        ("y ~ bs(x, knots=np.linspace(0.1, 0.9, 6000))", {}),
        ("y ~ ns(x, df=6000)", {}),
        ("y ~ cr(x, df=6000)", {}),
        ("y ~ cc(x, knots=np.linspace(0.1, 0.9, 6000))", {}),
        ("y ~ te(cr(x, df=100), cc(z, df=100))", {}),
        ("y ~ bs(x, df=3000) + bs(z, df=3000)", {}),
        ("y ~ bs(x, df=100):poly(z, 100)", {}),
        ("y ~ x", {"spread": "~ bs(z, df=6000)"}),
        ("poly(y, 6000) ~ x", {}),
    ],
)
def test_column_limit_precedes_basis_evaluation(
    additive_data, monkeypatch, convert, formula, options
):
    monkeypatch.setattr(
        StatefulTransform, "__call__", lambda *_, **__: pytest.fail("basis evaluated")
    )
    with pytest.raises(ValueError, match=r"limit is 5,000 columns|must be a single column"):
        modereg(formula, convert(additive_data), **options)


def test_column_limit_counts_levels_before_basis_evaluation(additive_data, monkeypatch):
    monkeypatch.setattr(
        StatefulTransform, "__call__", lambda *_, **__: pytest.fail("basis evaluated")
    )
    with pytest.raises(ValueError, match=r"8,000 of them from bs\(x, df=1000\):C\(k\)"):
        modereg("y ~ bs(x, df=1000):C(k)", additive_data)


def test_too_many_by_smooths_are_refused_before_setup(rng, monkeypatch):
    monkeypatch.setattr(source, source.build_dataset_setup.__name__, None)
    with pytest.raises(ValueError, match=r"30,000 of them from s\(x, by=C\(g\)\)"):
        modereg("y ~ s(x, by=C(g))", make_level_data(rng, 3_000, 30))
