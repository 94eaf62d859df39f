"""The migration from format 1, which was a dump of the fields of release 0.1.0's classes.

That format has the formula only as text, so the design is fitted again to the stored rows. The text
is in patsy's syntax with each factor as Python code, so the formula parser's rewriting of other
spellings is bypassed.
"""

import re
from datetime import timedelta, timezone
from typing import Any

import numpy as np

from pymode.formula.design import Design
from pymode.formula.frames import Table, drop_incomplete_rows
from pymode.formula.parsed_formula import build_from_patsy_terms
from pymode.formula.scope import Scope
from pymode.formula.syntax import QUOTED, expand_terms
from pymode.io.codec import DATEUTIL_ZONE_PATTERN, decode_value
from pymode.io.migrations.format1_calibration import compute_noise_records
from pymode.io.migrations.format5 import migrate_to_format6
from pymode.io.records.base import Record
from pymode.io.records.design import write_design
from pymode.io.records.model import write_layout
from pymode.io.schema import read_fit

# The term functions of 0.1.0's formulas, and their keywords.
TERM_FUNCTIONS = {"s": ("by", "kernel", "lengthscale", "lam")}
# The shortest lengthscale that 0.1.0 searched, as a fraction of the predictor's range.
MIN_RELATIVE_LENGTHSCALE = 2.0**-7
# The str() of a dateutil zone with a fixed offset, with any seconds as group 1.
FIXED_OFFSET_PATTERN = re.compile(r"tzoffset\(.*, (-?\d+)\)|tzutc\(\)")


def migrate_to_format5(result_kind: str, contents: Any) -> Record:
    """Return the record of format 5 for the still encoded `contents` of a result of format 1."""
    saved = decode_value(_correct_date_metadata(contents))
    data = saved["data"]
    design = _restore_design(data)
    is_complete = data["kept"]
    record = {
        "design": write_design(design),
        "role_names": {role: data["role_names"].get(role) for role in data["roles"]},
        "data": {
            "columns": data["columns"],
            "roles": data["roles"],
            "kept": is_complete,
            # Format 1 also stored the labels of incomplete rows.
            "index": data["index"] if is_complete.all() else data["index"][is_complete],
        },
    }
    if result_kind == "multimodereg":  # it had no factors and no smooth curves
        cell = {"levels": np.zeros(0, np.intp), "branches": saved["branches"], "curves": None}
        return record | {"cells": [cell]}

    record["options"] = saved["options"] | {"link": "identity"}
    record |= _convert_estimate(saved["estimate"], design)
    # Format 1 did not store a model of the noise, but computed it from the rest of the fit.
    fit = read_fit(migrate_to_format6(result_kind, record) | {"outcomes": None})
    return record | compute_noise_records(fit)


def _correct_date_metadata(tree: Any) -> Any:
    """Fix the time zones and frequencies that 0.1.0 wrote in a form that cannot be parsed."""
    if isinstance(tree, list):
        return [_correct_date_metadata(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    node = {key: _correct_date_metadata(value) for key, value in tree.items()}
    zone = node.get("zone", "")
    if named_zone := DATEUTIL_ZONE_PATTERN.fullmatch(zone):
        node["zone"] = named_zone[1]
    elif fixed_offset := FIXED_OFFSET_PATTERN.fullmatch(zone):
        node["zone"] = str(timezone(timedelta(seconds=int(fixed_offset[1] or 0))))
    if node.get("frequency"):
        try:
            decode_value(node)
        except ValueError:  # the name omits a parameter of the frequency, such as its holidays
            node["frequency"] = None
    return node


def _restore_design(data: Record) -> Design:
    """Parse the formula's text, and fit its levels and transforms to the stored rows."""
    text = data["formula"]
    text_without_strings = QUOTED.sub(lambda quoted: " " * len(quoted[0]), text)
    tilde_index = text_without_strings.find("~")
    response_code = text[:tilde_index].strip()
    formula = build_from_patsy_terms(
        response_code, expand_terms(text[tilde_index + 1 :]), TERM_FUNCTIONS
    )
    scope = Scope(Table(data["columns"]), data["captured"])
    scope.captured = data["captured"]
    scope.counts_booleans = False  # in 0.1.0 the sum of two booleans was their logical or
    design = Design(formula, scope)
    frame = drop_incomplete_rows(scope.columns, len(scope.table))[0]
    design.fit(frame)
    design.response.is_boolean = False  # 0.1.0 predicted numbers for a boolean response
    return design


def _convert_estimate(estimate: Record, design: Design) -> Record:
    """Return the top-level records of format 5 that replace format 1's ``estimate``."""
    smooth_terms = [term for term in estimate["terms"] if term["kernel"] != "slopes"]
    correction = None
    if estimate["offset"] is not None:
        correction = {"offset": estimate["offset"], "local_share": estimate["reshaped"]}
    penalty = {"name": "ridge", "strength": estimate["strength"]}
    if estimate["atoms"] is not None:
        penalty = {"name": "lasso", "strength": estimate["strength"], "atoms": estimate["atoms"]}
    return {
        "curve": {
            "coef": estimate["coef"],
            "centre": estimate["centre"],
            "scale": estimate["scale"],
            "slope": 1.0,
            "model": {
                "terms": _convert_terms(estimate, design),
                "layout": write_layout(design.layout),
            },
        },
        "covariance": {
            "total": estimate["sampled"] + estimate["unseen"],
            "sampling": estimate["sampled"],
            "df": estimate["freedom"],
        },
        "tests": [
            {key: term[key] for key in ("edf", "statistic", "rank", "pvalue")}
            for term in smooth_terms
        ],
        "correction": correction,
        "inestimable": None,
        "digest": None,
        "facts": {
            "bandwidth": estimate["bandwidth"],
            "edf": estimate["edf"],
            "converged": estimate["converged"],
            "at_edge": estimate["at_edge"],
            "dependence": estimate["dependence"],
            "spread_formula": "auto",
            "repeats": False,
            "dispersion": 0.0,
        },
        "row_fit": {
            "weights": estimate["weights"],
            "spread": estimate["spread"],
            "screened": estimate["screened"],
            "censoring_strata": estimate["censoring_strata"],
            "censored_by": estimate["censored_by"],
            "penalty": penalty,
            "penalised_coef": estimate["atom_coef"],
            "working": {
                "fitted": estimate["fitted"],
                "weights": estimate["curvature"],
                "score": estimate["score"],
            },
            "loo_shift": estimate["optimism"],
            "duals": [term["dual"] for term in smooth_terms],
        },
    }


def _convert_terms(estimate: Record, design: Design) -> list[Record]:
    """Return the state of the unpenalized linear term, and then that of each penalized term."""
    linear_map = estimate["linear_map"]
    column_count = len(design.layout.names)
    unpenalized_count = estimate["free"]
    linear_state = {
        "type": "linear",
        "label": "linear",
        "lam": 0.0,
        "level": np.pad(linear_map["level"], (0, column_count - unpenalized_count)),
        "kept": linear_map["kept"],
        "shift": linear_map["shift"],
        "rotation": linear_map["turn"],
    }
    states = [linear_state]
    smooth_inputs = _list_smooth_inputs(design)
    for index, term in enumerate(estimate["terms"]):
        lengthscales = np.array(term["lengthscales"])
        # A term's "lam" is in the user's units. The solver's is that of its first coefficient.
        lam = float(estimate["strength"][_find_first_coefficient(estimate, term)])
        shared = {"label": term["label"], "lam": lam, "lam_unit": term["lam"] / lam if lam else 1.0}
        if term["kernel"] == "slopes":  # the penalized linear columns
            columns = {
                "kept": np.arange(unpenalized_count, column_count),
                "shift": term["centre"],
                "rotation": 1 / lengthscales,
            }
            states.append(linear_state | shared | columns)
            continue
        unchanged_keys = ("kernel", "owner", "centre", "centres", "mapping", "offset", "error")
        # These values of "span" and "free" reproduce the summary's note that the lengthscale was
        # the shortest one searched, exactly when 0.1.0 had set "too_rough".
        tuning = {
            "lengthscales": lengthscales,
            "span": lengthscales / MIN_RELATIVE_LENGTHSCALE,
            "free": np.arange(len(lengthscales) if term["too_rough"] else 0),
        }
        states.append(
            {key: term[key] for key in unchanged_keys} | shared | smooth_inputs[index] | tuning
        )
    return states


def _list_smooth_inputs(design: Design) -> list[Record]:
    """Return the inputs of each smooth term. A call with a factor as ``by=`` has one per level."""
    smooth_inputs: list[Record] = []
    for call in design.formula.smooths:
        inputs = {
            "type": "kernel",
            "name": call.label,
            "predictors": call.predictors,
            "by": call.by,
        }
        levels = design.factors[call.by].levels if call.by else None
        if levels:
            smooth_inputs += [inputs | {"level": code} for code in range(len(levels))]
        else:
            smooth_inputs.append(inputs | {"level": None})
    return smooth_inputs


def _find_first_coefficient(estimate: Record, term: Record) -> int:
    """Return the index of the first penalized coefficient that belongs to `term`."""
    first_column = term["start"]
    if estimate["atoms"] is None:
        return first_column
    # The lasso penalizes other coefficients, which the matrix "atoms" maps to the columns.
    return int(np.abs(estimate["atoms"][first_column]).argmax())
