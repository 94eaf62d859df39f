"""The records ``design`` and ``data``: the parsed formulas, their factors, and the fitted rows."""

import pandas as pd

from pymode.formula.dataset import Dataset
from pymode.formula.design import Design
from pymode.formula.factors import Factor
from pymode.formula.frames import Table
from pymode.formula.grouping_terms import RandomEffectSpec
from pymode.formula.model_frame import LinearLayout
from pymode.formula.parsed_formula import Formula, SmoothSpec
from pymode.formula.scope import Scope
from pymode.io.records.base import Record, convert_optional
from pymode.io.unused_categories import drop_unused_categories


def _write_call(call: SmoothSpec) -> Record:
    return {
        "function": call.function,
        "predictors": call.predictors,
        "by": call.by,
        "options": call.options,
        "telling": call.label_options,
    }


def _read_call(record: Record) -> SmoothSpec:
    return SmoothSpec(
        function=record["function"],
        predictors=record["predictors"],
        by=record["by"],
        options=record["options"],
        label_options=record["telling"],
    )


def _write_random_effect(effect: RandomEffectSpec) -> Record:
    return {
        "group": effect.group,
        "slope": effect.slope,
        "has_baseline": effect.has_baseline,
        "is_fixed_factor": effect.is_fixed_factor,
    }


def _read_random_effect(record: Record) -> RandomEffectSpec:
    return RandomEffectSpec(
        group=record["group"],
        slope=record["slope"],
        has_baseline=record["has_baseline"],
        is_fixed_factor=record["is_fixed_factor"],
    )


def _write_formula(formula: Formula) -> Record:
    return {
        "response": formula.response,
        "linear": formula.linear,
        "text": formula.text,
        "offsets": formula.offsets,
        "absorbed": formula.absorbed,
        "calls": [_write_call(call) for call in formula.smooths],
        "random": [_write_random_effect(effect) for effect in formula.random_effects],
    }


def _read_formula(record: Record) -> Formula:
    return Formula(
        response=record["response"],
        linear=record["linear"],
        text=record["text"],
        offsets=record["offsets"],
        absorbed=record["absorbed"],
        smooths=[_read_call(call) for call in record["calls"]],
        random_effects=[_read_random_effect(effect) for effect in record["random"]],
    )


def _list_factors(design: Design) -> list[Factor]:
    """Return the factors in their saved order: the response, then those of the formulas."""
    return [design.response, *design.factors.values()]


def _write_factor(factor: Factor) -> Record:
    return {
        "levels": factor.levels,
        "width": factor.column_count,
        "transforms": [transform.get_state() for transform in factor.transforms],
    }


def _restore_factor(factor: Factor, record: Record) -> None:
    """Set the levels, column count and transform states of a newly compiled `factor`."""
    factor.levels = record["levels"]
    factor.column_count = record["width"]
    for transform, state in zip(factor.transforms, record["transforms"], strict=True):
        transform.restore_state(state)


def write_design(design: Design) -> Record:
    """Return the record of the parsed formulas, and of the state fitted to the training rows."""
    factors = _list_factors(design)
    return {
        "formula": _write_formula(design.formula),
        "spread": convert_optional(_write_formula, design.spread),
        "skew": convert_optional(_write_formula, design.skew),
        "columns": list(dict.fromkeys(name for factor in factors for name in factor.columns)),
        "kinds": design.input_kinds,
        "ranges": design.input_ranges,
        "variables": design.scope.captured,
        "origins": design.scope.origins,
        "counts_booleans": design.scope.counts_booleans,
        "orders": design.level_orders,
        "censored_code": design.response.censored_code,
        "is_boolean": design.response.is_boolean,
        "factors": [_write_factor(factor) for factor in factors],
    }


def read_design(record: Record, layout: LinearLayout | None = None) -> Design:
    """Rebuild a design without any rows.

    Its `layout` is saved with the curve, so a result of `multimodereg` has none.
    """
    scope = Scope(Table({}), record["variables"])
    # Empty placeholders suffice: compiling a formula only checks which names are columns.
    scope.columns = dict.fromkeys(record["columns"], pd.Series())
    scope.captured = record["variables"]
    scope.origins = record["origins"]
    scope.counts_booleans = record["counts_booleans"]
    design = Design(
        formula=_read_formula(record["formula"]),
        scope=scope,
        spread=convert_optional(_read_formula, record["spread"]),
        skew=convert_optional(_read_formula, record["skew"]),
    )
    scope.release_inputs()
    for factor, factor_record in zip(_list_factors(design), record["factors"], strict=True):
        _restore_factor(factor, factor_record)
    if layout is not None:
        design.layout = layout
    design.input_kinds = record["kinds"]
    design.input_ranges = record["ranges"]
    design.level_orders = record["orders"]
    design.response.censored_code = record["censored_code"]
    design.response.is_boolean = record["is_boolean"]
    return design


def write_dataset(data: Dataset) -> Record:
    """Return the record of the fitted rows."""
    return {
        "index": data.index,
        "kept": data.is_complete,
        "columns": {name: drop_unused_categories(data, name) for name in data.frame},
        "roles": {role: data.get_role_values(role) for role in data.roles},
    }


def read_dataset(record: Record, design: Design, role_names: dict[str, str | None]) -> Dataset:
    """Rebuild the fitted rows, evaluating the response and the model frame from the columns."""
    frame = pd.DataFrame(record["columns"], copy=False)
    return Dataset(
        design=design,
        frame=frame,
        roles=pd.DataFrame(record["roles"], index=frame.index, copy=False),
        role_names=role_names,
        index=record["index"],
        is_complete=record["kept"],
        response=design.evaluate_response(frame),
        model_frame=design.build_model_frame(frame),
    )
