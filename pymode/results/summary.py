"""The contents of `ModalResults.summary`, formatted as strings."""

from textwrap import shorten

import numpy as np
import pandas as pd

from pymode.inference.covariance import TermTest
from pymode.inference.fitted import FittedModel
from pymode.inference.term_estimates import compute_random_effect_sd
from pymode.results.notes import list_notes
from pymode.results.tables import Summary, format_number, format_pvalue
from pymode.terms.random import RandomEffect
from pymode.terms.smooth import Smooth

MAX_FORMULA_LENGTH = 500
MAX_LISTED_LENGTHSCALES = 3
# Below this edf, a random effect's variance is nonzero only because the search grid is finite.
MIN_RANDOM_EFFECT_EDF = 1e-4


def format_row_counts(counts: dict[str, int]) -> dict[str, str]:
    """Return the header entries for the numbers of used and dropped rows."""
    header = {"Observations": f"{counts['used']:,}", "Dropped (missing)": f"{counts['missing']:,}"}
    if counts.get("weightless"):
        header["Zero weight"] = f"{counts['weightless']:,}"
    if counts.get("singletons"):
        header["Dropped (singletons)"] = f"{counts['singletons']:,}"
    return header


def build_summary(fit: FittedModel, tidy: pd.DataFrame, glance: pd.Series, alpha: float) -> Summary:
    """Assemble the header, the tables of terms and the notes.

    Parameters
    ----------
    fit : FittedModel
    tidy : DataFrame
        The result of `ModalResults.tidy` at `alpha`.
    glance : Series
        The only row of `ModalResults.glance`.
    alpha : float
        One minus the confidence level of the intervals in `tidy`.

    Returns
    -------
    Summary
    """
    model = fit.curve.model
    coefficients = tidy.iloc[: len(fit.parameters.names)].set_index("term")
    header = format_row_counts(fit.counts)
    header |= _describe_fit(fit, glance)
    header |= _describe_response(fit)
    for code in fit.design.formula.absorbed:
        header[f"Levels of {code}"] = f"{fit.design.factors[code].column_count:,}"
    header |= _describe_penalty(fit)
    if model.selects_slopes:
        is_selected = coefficients["estimate"] != 0
        header["Zero slopes (not shown)"] = str((~is_selected).sum())
        coefficients = coefficients[is_selected]
    elif model.norm.induces_sparsity and model.smooths:
        header["Support points"] = str(fit.counts["support"])

    # The tests of the random effects precede those of the smooth terms.
    random_tests = fit.estimate.term_tests[: len(model.random_effects)]
    smooth_tests = fit.estimate.term_tests[len(model.random_effects) :]
    frames = []
    if len(coefficients):
        frames.append(_format_coefficients(coefficients, alpha))
    if model.smooths:
        records = [
            _format_smooth(term, test)
            for term, test in zip(model.smooths, smooth_tests, strict=True)
        ]
        frames.append(pd.DataFrame(records, index=[term.label for term in model.smooths]))
    if model.random_effects:
        records = [
            _format_random_effect(fit, term, test)
            for term, test in zip(model.random_effects, random_tests, strict=True)
        ]
        frames.append(pd.DataFrame(records, index=[term.label for term in model.random_effects]))
    formula = shorten(glance["formula"], MAX_FORMULA_LENGTH, placeholder=" ...")
    return Summary(
        title=f"Modal regression: {formula}", header=header, frames=frames, notes=list_notes(fit)
    )


def _describe_fit(fit: FittedModel, glance: pd.Series) -> dict[str, str]:
    options = fit.options
    bandwidth_rule = options.bandwidth if isinstance(options.bandwidth, str) else "fixed"
    header = {} if options.link == "identity" else {"Link": options.link}
    return header | {
        "Bandwidth": f"{format_number(glance['bandwidth'])} ({bandwidth_rule})",
        "Modal kernel": options.modal_kernel,
        "Effective df": f"{fit.estimate.edf:.1f}",
        "Converged": "yes" if fit.estimate.converged else "NO",
        "Modal risk": format_number(glance["modal_risk"]),
        "Breakdown point": f"{glance['breakdown_point']:.2f}",
    }


def _describe_response(fit: FittedModel) -> dict[str, str]:
    """Return the header entries for the range of the peak scale, and any floor or cap."""
    options = fit.options
    support = fit.response_model.support
    header = {}
    if support.is_discrete:
        header["Response"] = "discrete"
    elif options.debias or fit.estimate.spread_formula != "auto":
        name = "Peak width" if options.link == "identity" else f"Peak width ({options.link})"
        scale_model = fit.response_model.scale_model
        scale_range = scale_model.typical_scale * np.exp(scale_model.bounds)
        # Ends that agree to two significant digits are shown once.
        rounded_ends = [float(f"{scale:.2g}") for scale in scale_range]
        header[name] = " to ".join(f"{scale:,g}" for scale in dict.fromkeys(rounded_ends))
    if not fit.design.response.has_labels:
        if np.isfinite(support.floor):
            header["Floor"] = f"{support.floor:g}"
        if np.isfinite(support.cap):
            header["Cap"] = f"{support.cap:g}"
    return header


def _describe_penalty(fit: FittedModel) -> dict[str, str]:
    model = fit.curve.model
    has_penalized_slopes = bool(model.penalized_terms) and not model.tested_terms
    header = {}
    if has_penalized_slopes or model.smooths:
        header["Penalty"] = fit.options.penalty
    if has_penalized_slopes:
        term = model.penalized_terms[0]
        header["Lambda"] = format_number(term.lam * term.lam_unit)
    return header


def _format_coefficients(coefficients: pd.DataFrame, alpha: float) -> pd.DataFrame:
    """Format rows of `tidy` with statsmodels' column names, without the empty columns."""
    table = pd.DataFrame(
        {
            "coef": coefficients["estimate"].map(format_number).replace("", "dropped"),
            "std err": coefficients["std_error"].map(format_number),
            "t": coefficients["statistic"].map(format_number),
            "P>|t|": coefficients["p_value"].map(format_pvalue),
            f"[{alpha / 2:g}": coefficients["conf_low"].map(format_number),
            f"{1 - alpha / 2:g}]": coefficients["conf_high"].map(format_number),
        }
    )
    return table.loc[:, (table != "").any()]


def _format_smooth(term: Smooth, test: TermTest) -> dict[str, str]:
    lengthscales = term.settings.get("lengthscale", {})
    lengthscale_text = "various"
    if len(lengthscales) <= MAX_LISTED_LENGTHSCALES:
        lengthscale_text = ", ".join(map(format_number, lengthscales.values()))
    return {
        "kernel": term.description,
        "lengthscale": lengthscale_text,
        "lambda": f"{term.lam * term.lam_unit:.3g}",
        "rank": str(term.column_count),
    } | _format_test(test)


def _format_random_effect(fit: FittedModel, term: RandomEffect, test: TermTest) -> dict[str, str]:
    sd = compute_random_effect_sd(fit.estimate, term) if test.edf > MIN_RANDOM_EFFECT_EDF else 0.0
    return {"levels": f"{term.level_count:,}", "std dev": format_number(sd)} | _format_test(test)


def _format_test(test: TermTest) -> dict[str, str]:
    return {
        "edf": f"{test.edf:.1f}",
        "F": format_number(test.statistic),
        "P>F": format_pvalue(test.pvalue),
    }
