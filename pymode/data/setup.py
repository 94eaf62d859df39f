"""Construction of a standardized sample and its model from a dataset in the user's units."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pymode.arrays import Floats, Ints, select_spaced_indices
from pymode.data.censoring import Censoring, find_censoring_strata
from pymode.data.leverage import LeverageDetector, fit_leverage_detector, select_leverage_predictors
from pymode.data.population import Population
from pymode.data.response import ResponseUnits, mask_link_limits, validate_link_range
from pymode.data.row_selection import RowSelection
from pymode.data.sample import ROWS_PER_COLUMN, Sample, compute_canonical_order
from pymode.data.singletons import Singletons
from pymode.data.strata import Strata, select_stratified_rows
from pymode.dependence.sampling import Clustered, Independent, Serial
from pymode.formula.dataset import Dataset
from pymode.formula.design import MAX_LINEAR_LEVELS, Design
from pymode.formula.factors import as_numbers
from pymode.formula.model_frame import ModelFrame
from pymode.matrix import Matrix, stack_columns
from pymode.matrix.base import iter_columns
from pymode.noise.residual_peak import estimate_rounding_step
from pymode.options import Options
from pymode.solver.links import LINKS, Link
from pymode.terms import linear, registry
from pymode.terms.base import Term, TrainingData
from pymode.terms.fixed import FixedEffect
from pymode.terms.model import AdditiveModel
from pymode.terms.smooth import SUMMARY_ROWS

# Without max_rank=, a smooth term has at most MAX_TERM_CELLS / row_count features, in this range.
MIN_DEFAULT_RANK = 120
MAX_DEFAULT_RANK = 400
MAX_TERM_CELLS = 120_000_000
NOMINAL_RANK = 40  # the columns that a smooth term then counts for in the size limits


@dataclass(frozen=True)
class FitSetup:
    """The inputs of an estimator: a dataset, its standardized sample and the untuned model.

    Attributes
    ----------
    sample
        The rows, with the weights of the kernel fit.
    row_selection
        The weights of both the kernel fit and the likelihood.
    model
        The mode's model, before its hyperparameters are tuned.
    censoring, censoring_predictors
        For a censored fit without `debias`, its censoring weights and the names of the variables
        that define their strata.
    series
        The order in which the rows may be serially dependent; None if that is ruled out.
    has_time
        Whether ``time=`` gave that order.
    leverage_detector
        Marks the rows of high leverage in any model frame.
    population
        The source from which `data` was drawn, if it is a subsample.
    singletons
        The rows that were given zero weight for being alone in a level of a fixed effect.
    """

    data: Dataset
    sample: Sample
    row_selection: RowSelection
    model: AdditiveModel
    censoring: Censoring | None
    censoring_predictors: list[str]
    series: Serial | None
    has_time: bool
    leverage_detector: LeverageDetector
    population: Population | None
    singletons: Singletons | None = None


def build_dataset_setup(
    data: Dataset, options: Options, population: Population | None = None
) -> FitSetup:
    """Select and standardize the rows of a dataset, and create the terms of its model.

    The sample's rows are independent or clustered. An estimator tests for serial dependence later.

    Parameters
    ----------
    data
        The rows, in memory.
    options
        The user's arguments.
    population
        The source from which `data` was drawn, if it is a subsample.
    """
    design = data.design
    frame = data.model_frame
    link = LINKS[options.link]
    max_rank = _choose_max_rank(data, options, population.row_count if population else len(data))
    design_matrix = frame.build_linear_matrix(design.layout)
    validate_link_range(data, options.link)

    censoring, censoring_predictors = _estimate_censoring(data, options)
    if censoring is None:
        case_weights = data.compute_case_weights()
    else:
        case_weights = censoring.compute_case_weights()
        case_weights = case_weights / case_weights.sum()
    linked_response = _compute_linked_response(data, link)
    predictor_columns = _iter_predictor_columns(data, design_matrix)
    order = compute_canonical_order(linked_response, predictor_columns, case_weights)
    selection = RowSelection.from_dataset(data, options, case_weights, order)
    case_weights = selection.kernel_weights
    order = selection.kernel_order

    strata = Strata.from_design(
        design, frame.take(order[select_spaced_indices(len(order), SUMMARY_ROWS)])
    )
    level_codes = strata.compute_codes(frame)
    subsample_indices = select_stratified_rows(
        order=order,
        strata=[codes for i, codes in enumerate(level_codes) if i != strata.high_cardinality_index],
        target_count=max(SUMMARY_ROWS, ROWS_PER_COLUMN * design_matrix.shape[1]),
    )

    fixed_effects = _create_fixed_effects(design, options, frame, selection)
    unpenalized_term = _create_unpenalized_term(
        data=data,
        options=options,
        design_matrix=design_matrix,
        fixed_effects=fixed_effects,
        selection=selection,
        subsample_indices=subsample_indices,
    )
    has_constant = bool(unpenalized_term.constant_coef.any())
    units = ResponseUnits.from_dataset(
        data=data,
        link=link,
        row_indices=subsample_indices,
        weights=case_weights[subsample_indices],
        is_centered=has_constant,
    )
    training = TrainingData(
        model_frame=frame,
        weights=case_weights,
        row_order=order,
        has_constant=has_constant,
        norm=options.norm,
        max_rank=max_rank,
    )
    penalized_terms = _create_penalized_terms(design, options, design_matrix, training, units.scale)

    leverage_detector, is_high_leverage = fit_leverage_detector(
        frame=frame,
        column_counts=select_leverage_predictors(design, unpenalized_term.column_indices),
        subsample_indices=subsample_indices,
        strata=strata,
    )
    sample = Sample(
        response=units.standardize_response(data.response, frame),
        frame=frame,
        weights=case_weights,
        is_high_leverage=is_high_leverage,
        strata=level_codes,
        order=order,
        row_indices=np.arange(len(data)),
        sampling=create_sampling(data, dependence="none"),
        rounding_step=estimate_rounding_step(linked_response[subsample_indices]) / units.scale,
        unpenalized_column_count=unpenalized_term.column_count,
        max_rank=max_rank,
        units=units,
        high_cardinality_index=strata.high_cardinality_index,
    )
    may_be_serial = options.dependence != "none" and not isinstance(sample.sampling, Clustered)
    return FitSetup(
        data=data,
        sample=sample,
        row_selection=selection,
        model=AdditiveModel([unpenalized_term, *fixed_effects, *penalized_terms], options.norm),
        censoring=censoring,
        censoring_predictors=censoring_predictors,
        series=create_serial_sampling(data) if may_be_serial else None,
        has_time="time" in data.roles,
        leverage_detector=leverage_detector,
        population=population,
    )


def create_sampling(data: Dataset, dependence: str) -> Independent:
    """Return the sampling scheme for `dependence`, "none" or "markov". ``groups=`` overrides it."""
    cluster_codes = data.encode_role("groups")
    if cluster_codes is not None:
        return Clustered(cluster_codes)
    return create_serial_sampling(data) if dependence == "markov" else Independent()


def create_serial_sampling(data: Dataset) -> Serial:
    """Return the rows as a series: sorted by ``time=`` if it was given, and else as they are."""
    time_codes = data.encode_role("time")
    if time_codes is None:
        return Serial(np.arange(len(data)))
    # Ties are broken by a fixed permutation of the response's ranks, not by the input's order.
    response_ranks = np.argsort(np.argsort(data.response, kind="stable"))
    tie_breaker = np.random.default_rng(0).permutation(len(data))[response_ranks]
    return Serial(np.lexsort((tie_breaker, time_codes)))


def _choose_max_rank(data: Dataset, options: Options, row_count: int) -> int:
    """Return the maximum number of features of a smooth term; raise if the model is too large."""
    if options.max_rank:
        max_rank = options.max_rank
        counted_rank = min(max_rank, row_count)
    else:
        max_rank = int(np.clip(MAX_TERM_CELLS // row_count, MIN_DEFAULT_RANK, MAX_DEFAULT_RANK))
        counted_rank = NOMINAL_RANK
    data.design.validate_model_size(data.design.formula, len(data), counted_rank)
    return max_rank


def _estimate_censoring(data: Dataset, options: Options) -> tuple[Censoring | None, list[str]]:
    """Return the censoring of a fit without `debias`, and the variables that define its strata."""
    strata = data.encode_role("censoring_strata")
    if strata is not None and not data.is_censorable:
        raise ValueError(
            "censoring_strata needs event= or a Surv() response to identify the censored rows. "
            "Pass one of them, or remove censoring_strata=."
        )
    if options.debias or not data.is_censorable:
        return None, []
    if not data.bounds.is_right_censoring:
        raise ValueError(
            f"{data.design.formula.response} has left or interval censoring, or delayed entry, "
            "which need debias=True."
        )
    names = ["censoring_strata"]
    if strata is None:
        strata, names = find_censoring_strata(Censoring.from_dataset(data), data.model_frame.values)
    return Censoring.from_dataset(data, strata), names


def _compute_linked_response(data: Dataset, link: Link) -> Floats:
    """Return the response on the link's scale minus the offset; 0 where the link is infinite."""
    linked = link(data.response) - data.model_frame.sum_factors(data.design.formula.offsets)
    return np.where(mask_link_limits(data.response, link), 0.0, linked)


def _iter_predictor_columns(data: Dataset, design_matrix: Matrix) -> Iterator[Floats]:
    """Yield the columns of `design_matrix`, and then those of the other terms' predictors."""
    formula = data.design.formula
    yield from iter_columns(design_matrix)
    for call in formula.smooths:
        yield from data.model_frame.compute_coordinates(call.predictors).T
    random_slopes = [effect.slope for effect in formula.random_effects if effect.slope]
    for code in (
        *formula.groupings,
        *formula.high_cardinality_effects,
        *formula.offsets,
        *random_slopes,
    ):
        yield as_numbers(data.model_frame.values[code])[:, 0]


def _count_intercepts(design: Design) -> int:
    """Return 1 if the first linear column is an intercept, and else 0."""
    return int(() in design.formula.linear)


def _has_penalized_slopes(design: Design, options: Options, design_matrix: Matrix) -> bool:
    """Return whether ``penalty=`` acts on the linear columns, as in a ridge or lasso regression."""
    has_slopes = design_matrix.shape[1] > _count_intercepts(design)
    return options.norm.penalizes_coefficients and not design.formula.smooths and has_slopes


def _create_fixed_effects(
    design: Design, options: Options, frame: ModelFrame, selection: RowSelection
) -> list[FixedEffect]:
    """Return a term for each fixed effect that has many levels."""
    codes = design.formula.high_cardinality_effects
    if codes and options.norm.induces_sparsity:
        raise ValueError(
            f'penalty="l1" cannot be used with {codes[0]}, which has over {MAX_LINEAR_LEVELS} '
            'levels. Use penalty="l2", or merge levels.'
        )
    terms = []
    for code in codes:
        level_count = design.factors[code].column_count
        row_counts = np.bincount(
            frame.get_level_codes(code)[selection.kernel_order], minlength=level_count
        )
        terms.append(FixedEffect.from_row_counts(code, row_counts))
    return terms


def _create_unpenalized_term(
    data: Dataset,
    options: Options,
    design_matrix: Matrix,
    fixed_effects: list[FixedEffect],
    selection: RowSelection,
    subsample_indices: Ints,
) -> linear.LinearTerm:
    """Return the unpenalized linear columns, without those collinear with `fixed_effects`."""
    design = data.design

    def create_term(column_indices: Ints) -> linear.LinearTerm:
        return linear.build_unpenalized_term(
            design.layout, design_matrix, column_indices, subsample_indices, selection.kernel_order
        )

    if _has_penalized_slopes(design, options, design_matrix):
        term = create_term(np.arange(_count_intercepts(design)))
    else:
        term = create_term(_list_usable_columns(design, design_matrix, selection.kernel_weights))
    if fixed_effects and term.column_count > 1:
        frame = data.model_frame.take(selection.kernel_order)
        indicators = stack_columns([effect.build_columns(frame) for effect in fixed_effects])
        term = create_term(linear.find_unabsorbed_columns(term, indicators, frame))
    return term


def _list_usable_columns(design: Design, design_matrix: Matrix, case_weights: Floats) -> Ints:
    """Return the indices of the linear columns, without those of fixed effects' empty levels."""
    is_usable = np.ones(design_matrix.shape[1], dtype=bool)
    for code in design.layout.slices.keys() & set(design.formula.absorbed):
        columns = design.layout.slices[code]
        is_usable[columns] = (
            design_matrix.select_columns(columns).compute_gram(case_weights).diagonal() > 0
        )
    return np.flatnonzero(is_usable)


def _create_penalized_terms(
    design: Design,
    options: Options,
    design_matrix: Matrix,
    training: TrainingData,
    response_scale: float,
) -> list[Term]:
    """Return the random effects and smooth terms, or else the penalized linear slopes."""
    terms = list(
        registry.iter_penalized_terms(design.formula, design, training, options, response_scale)
    )
    if _has_penalized_slopes(design, options, design_matrix):
        slope_indices = np.arange(_count_intercepts(design), design_matrix.shape[1])
        lam_unit = options.norm.compute_lambda_unit(1, response_scale)
        terms = [
            linear.build_slopes_term(
                design.layout, training, slope_indices, "slopes", options.lam, lam_unit
            )
        ]
    registry.require_known_keys(design, terms, options)
    return terms
