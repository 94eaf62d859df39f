"""The distribution of the response about a curve that was fitted without the likelihood.

A kernel fit (``debias=False``) estimates only the curve. Prediction intervals also need the
conditional distribution, which is fitted here with that curve held fixed.
"""

from dataclasses import replace

import numpy as np

from pymode.arrays import Floats
from pymode.data.distribution_terms import DistributionTerms
from pymode.data.setup import build_dataset_setup
from pymode.data.singletons import exclude_singletons
from pymode.estimation.likelihood_fit import estimate_by_likelihood
from pymode.formula.dataset import Dataset
from pymode.formula.model_frame import ModelFrame
from pymode.formula.parsed_formula import build_formula
from pymode.noise.outcome_model import OutcomeModel
from pymode.options import Options
from pymode.solver.norms import KERNEL_NORM
from pymode.terms import linear
from pymode.terms.model import AdditiveModel

CURVE_CODE = "\0curve"  # the offset's factor code, which no formula can contain


def fit_residual_distribution(data: Dataset, options: Options, curve: Floats) -> OutcomeModel:
    """Fit the conditional distribution with `curve` as an offset and an intercept-only mode.

    Parameters
    ----------
    data, options
        The rows and the options of a kernel fit.
    curve : ndarray of shape (rows,)
        That fit's linear predictor.

    Returns
    -------
    OutcomeModel
        Its `mode_offset` is the fitted intercept, which shifts the distribution but not the
        prediction. The prediction remains the curve, except for a point mass at a limit of the
        link and for a negative duration.
    """
    options = replace(
        options, debias=True, bandwidth="auto", response_type="continuous", limits=(None, None)
    )
    included_data, _singletons = exclude_singletons(data)
    setup = build_dataset_setup(included_data, options)
    terms = DistributionTerms(setup)
    sample = setup.sample

    # Make the curve the only offset. It includes the location, so the response is not centered.
    frame = ModelFrame(sample.frame.values | {CURVE_CODE: curve[:, None]}, len(data))
    units = sample.units._replace(center=0.0, offsets=[CURVE_CODE])
    sample = replace(
        sample,
        response=units.standardize_response(data.response, frame),
        frame=frame,
        is_high_leverage=np.zeros(len(data), dtype=bool),
        strata=[],
        unpenalized_column_count=1,
        units=units,
        high_cardinality_index=None,
    )

    # Reduce the mode's model to an intercept. `terms` keeps the original predictors for the other
    # parameters of the distribution.
    intercept_formula = build_formula([()])  # the intercept is the term without factors
    intercept_layout = data.design.build_layout(intercept_formula, frame)
    setup = replace(
        setup,
        data=replace(setup.data, model_frame=frame),
        sample=sample,
        model=AdditiveModel(
            [*linear.build_shrinkage_terms(intercept_layout, terms.training)], KERNEL_NORM
        ),
    )
    result = estimate_by_likelihood(setup, options, terms, is_inestimable=None)
    outcomes = result.outcomes
    assert outcomes is not None

    # Remove the alternative modes that would replace the curve in predictions.
    link_point_masses = tuple(
        value for value in outcomes.support.piles if value in units.link.limits
    )
    return replace(
        outcomes,
        shape=outcomes.shape._replace(has_secondary_mode=False),
        support=outcomes.support._replace(piles=link_point_masses),
        mode_offset=units.scale * float(result.coef[0]),
    )
