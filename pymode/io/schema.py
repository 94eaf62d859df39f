"""The top-level record of each kind of result in format 6, which docs/saving.md describes.

The nested records are in `pymode.io.records`.
"""

from pymode.formula.dataset import Dataset
from pymode.formula.design import Design
from pymode.inference.estimate import Curve, Estimate
from pymode.inference.fitted import FittedModel
from pymode.io.migrations.format5_outcomes import LegacyOutcomes
from pymode.io.records.base import Record, convert_optional, report_missing_keys
from pymode.io.records.branches import read_cell, write_cell
from pymode.io.records.design import read_dataset, read_design, write_dataset, write_design
from pymode.io.records.estimate import (
    read_conformal_scores,
    read_correction,
    read_covariance,
    read_inestimable,
    read_options,
    read_row_fit,
    read_singleton_effects,
    read_summary_statistics,
    read_term_test,
    write_conformal_scores,
    write_correction,
    write_covariance,
    write_inestimable,
    write_options,
    write_row_fit,
    write_singleton_effects,
    write_summary_statistics,
    write_term_test,
)
from pymode.io.records.model import read_curve, write_curve
from pymode.io.records.outcomes import (
    read_outcome_model,
    read_scale_model,
    write_outcome_model,
    write_scale_model,
)
from pymode.multimodal.cells import Cell
from pymode.noise.outcome_model import OutcomeModel
from pymode.noise.outcomes import Outcomes
from pymode.solver.links import LINKS, Link


def write_fit(fit: FittedModel) -> Record:
    """Return the record of a result of `modereg`."""
    estimate = fit.estimate
    record = {
        "design": write_design(fit.design),
        "role_names": fit.role_names,
        "options": write_options(fit.options),
        "curve": write_curve(estimate.curve),
        **_write_outcomes(fit.response_model.outcomes),
        "kernel_scale": convert_optional(write_scale_model, estimate.scale_model),
        "inestimable": convert_optional(write_inestimable, estimate.inestimable),
        "singletons": convert_optional(write_singleton_effects, estimate.singletons),
        "covariance": write_covariance(estimate.covariance),
        "tests": [write_term_test(test) for test in estimate.term_tests],
        "correction": convert_optional(write_correction, estimate.correction),
        "facts": {
            "bandwidth": estimate.bandwidth,
            "edf": estimate.edf,
            "converged": estimate.converged,
            "at_edge": estimate.is_bandwidth_at_boundary,
            "dependence": estimate.dependence,
            "spread_formula": estimate.spread_formula,
            "repeats": estimate.has_duplicate_rows,
            "dispersion": estimate.dispersion,
        },
        "conformal": convert_optional(write_conformal_scores, fit.conformal),
        "digest": convert_optional(write_summary_statistics, fit.summary_statistics),
    }
    if fit.stored_rows is not None:
        data, row_fit = fit.stored_rows
        record["data"] = write_dataset(data)
        record["row_fit"] = write_row_fit(row_fit)
    return record


def read_fit(record: Record) -> FittedModel:
    """Rebuild the contents of a result of `modereg`. A missing key raises ValueError."""
    with report_missing_keys():
        options = read_options(record["options"])
        curve = read_curve(record["curve"], options.norm)
        design = read_design(record["design"], layout=curve.model.layout)
        outcomes = _read_outcomes(record, design=design, curve=curve, link=LINKS[options.link])
        estimate = _read_estimate(record, curve=curve, outcomes=outcomes)
        stored = None
        # The rows may be absent only if their summary statistics are present.
        if "row_fit" in record or record["digest"] is None:
            data = read_dataset(record["data"], design, record["role_names"])
            stored = (data, read_row_fit(record["row_fit"]))
        return FittedModel(
            design=design,
            options=options,
            estimate=estimate,
            role_names=record["role_names"],
            stored_rows=stored,
            summary_statistics=convert_optional(read_summary_statistics, record["digest"]),
            conformal=convert_optional(read_conformal_scores, record["conformal"]),
        )


def _write_outcomes(outcomes: Outcomes) -> Record:
    """Return the top-level keys that hold the distribution of the response."""
    if isinstance(outcomes, OutcomeModel):
        return {"outcomes": write_outcome_model(outcomes)}
    if isinstance(outcomes, LegacyOutcomes):
        return {"noise": outcomes.noise_record, "calibration": outcomes.calibration_record}
    raise TypeError(f"Cannot save an outcome model of type {type(outcomes).__name__}.")


def _read_outcomes(record: Record, design: Design, curve: Curve, link: Link) -> Outcomes | None:
    """Rebuild the distribution of the response from the top-level `record`."""
    if "noise" in record or "calibration" in record:
        return LegacyOutcomes.from_record(record, design=design, curve=curve, link=link)
    if record["outcomes"] is None:  # only while format 1 is being migrated
        return None
    return read_outcome_model(record["outcomes"], link)


def _read_estimate(record: Record, curve: Curve, outcomes: Outcomes | None) -> Estimate:
    """Rebuild the estimate from the top-level `record`."""
    facts = record["facts"]
    return Estimate(
        curve=curve,
        outcomes=outcomes,
        scale_model=convert_optional(read_scale_model, record["kernel_scale"]),
        inestimable=convert_optional(read_inestimable, record["inestimable"]),
        singletons=convert_optional(read_singleton_effects, record["singletons"]),
        covariance=read_covariance(record["covariance"]),
        term_tests=[read_term_test(test) for test in record["tests"]],
        correction=convert_optional(read_correction, record["correction"]),
        bandwidth=facts["bandwidth"],
        edf=facts["edf"],
        converged=facts["converged"],
        is_bandwidth_at_boundary=facts["at_edge"],
        dependence=facts["dependence"],
        spread_formula=facts["spread_formula"],
        has_duplicate_rows=facts["repeats"],
        dispersion=facts["dispersion"],
    )


def write_branches(data: Dataset, cells: list[Cell]) -> Record:
    """Return the record of a result of `multimodereg`."""
    return {
        "design": write_design(data.design),
        "role_names": data.role_names,
        "data": write_dataset(data),
        "cells": [write_cell(cell) for cell in cells],
    }


def read_branches(record: Record) -> tuple[Dataset, list[Cell]]:
    """Rebuild the contents of a result of `multimodereg`. A missing key raises ValueError."""
    with report_missing_keys():
        design = read_design(record["design"])
        data = read_dataset(record["data"], design, record["role_names"])
        return data, [read_cell(cell) for cell in record["cells"]]
