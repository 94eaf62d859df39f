"""The choice of the linear terms' columns and contrasts, which is delegated to patsy."""

from collections.abc import Iterable, Mapping

import pandas as pd
import patsy
import patsy.builtins

from pymode.formula.factors import Factor
from pymode.formula.model_frame import LinearLayout, ModelFrame, SubtermCoding
from pymode.formula.parsed_formula import Formula


def compute_layout(
    formula: Formula, factors: Mapping[str, Factor], model_frame: ModelFrame
) -> LinearLayout:
    """Return the layout of the linear terms of `formula`, given its fitted `factors` by code."""
    design_info = _build_design_info(formula, factors, model_frame)
    codings = [
        SubtermCoding(
            factors=[factor.name() for factor in subterm.factors],
            contrasts={
                factor.name(): contrast.matrix
                for factor, contrast in subterm.contrast_matrices.items()
            },
        )
        for subterms in design_info.term_codings.values()
        for subterm in subterms
    ]
    return LinearLayout(
        codings=codings,
        names=_format_column_names(design_info.column_names, factors.values()),
        slices=dict(design_info.term_name_slices),
    )


def _build_design_info(
    formula: Formula, factors: Mapping[str, Factor], model_frame: ModelFrame
) -> patsy.DesignInfo:
    """Return patsy's description of the columns. One row suffices, since the levels are known."""
    first_row = {}
    for code, factor in factors.items():
        if factor.is_grouping:
            continue
        first_row[code] = model_frame.values[code][:1]
        if factor.levels is not None:
            first_row[code] = patsy.builtins.C(first_row[code], factor.contrast, factor.levels)
    terms = [patsy.Term(map(patsy.LookupFactor, term)) for term in formula.linear]
    try:
        design_infos = patsy.design_matrix_builders([terms], lambda: iter([first_row]), eval_env=0)
    except patsy.PatsyError as error:
        raise ValueError(f"Cannot code the categories in {formula.text}: {error}") from None
    return design_infos[0]


def _format_column_names(names: list[str], factors: Iterable[Factor]) -> list[str]:
    """Replace the repr of each interval or timestamp level in patsy's `names` by its str."""
    for factor in factors:
        for level in factor.levels or ():
            if isinstance(level, pd.Interval | pd.Timestamp):
                names = [name.replace(repr(level), str(level)) for name in names]
    return names
