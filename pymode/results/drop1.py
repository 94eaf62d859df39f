"""Tests of the terms that can be dropped without violating marginality, as in R's drop1."""

from collections import Counter, defaultdict

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from pymode.inference.fitted import FittedModel


def tabulate_droppable_terms(fit: FittedModel, linear_tests: pd.DataFrame) -> pd.DataFrame:
    """Return the F test of each term that no other term contains.

    Parameters
    ----------
    fit : FittedModel
    linear_tests : DataFrame
        The table of `ModalResults.wald_test_terms`.

    Returns
    -------
    DataFrame
        The columns ``statistic``, ``df`` and ``pvalue``, indexed by term.
    """
    model = fit.curve.model
    term_factors: dict[str, set[str]] = {}
    # A smooth term with by= has a test for each level. Their Wald statistics (df * F) are summed.
    wald_statistics: dict[str, float] = defaultdict(float)
    degrees_of_freedom: Counter[str] = Counter()
    for factor_codes in fit.design.formula.linear:
        name = ":".join(factor_codes)
        if name in linear_tests.index:
            term_factors[name] = set(factor_codes)
            degrees_of_freedom[name] = linear_tests.loc[name, "df_constraint"]
            wald_statistics[name] = degrees_of_freedom[name] * linear_tests.loc[name, "statistic"]
    for term, test in zip(model.tested_terms, fit.estimate.term_tests, strict=True):
        term_factors[term.name] = set(term.factors)
        degrees_of_freedom[term.name] += test.rank
        wald_statistics[term.name] += test.rank * np.nan_to_num(test.statistic)

    random_names = {term.name for term in model.random_effects}

    def contains_term(outer: str, inner: str) -> bool:
        if outer in random_names and inner not in random_names:
            return False  # a random slope does not require its fixed slope
        return term_factors[inner] < term_factors[outer]

    names = [
        name
        for name in term_factors
        if not any(contains_term(other, name) for other in term_factors)
    ]
    df = pd.Series([degrees_of_freedom[name] for name in names], index=names, dtype=int)
    statistic = pd.Series([wald_statistics[name] for name in names], index=names, dtype=float) / df
    pvalue = fdtrc(df, fit.estimate.covariance.df, statistic)
    return pd.DataFrame({"statistic": statistic, "df": df, "pvalue": pvalue})
