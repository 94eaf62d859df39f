"""Markov sampling of a frame's rows: Remark 2 of the Markov paper."""

from typing import Any

import numpy as np
import pandas as pd

from pymode.arrays import Floats
from pymode.formula.dataset import prepare_dataset
from pymode.formula.frames import Table
from pymode.formula.scope import get_caller_variables
from pymode.inference.fitted import FittedModel
from pymode.options import Options, require_count, require_positive
from pymode.runtime import run_job
from pymode.terms.registry import get_formula_functions


def markov_sample(
    formula: str,
    data: Any,
    size: int,
    *,
    kernel: Any = None,
    temperature: float = 1.0,
    seed: int = 0,
) -> pd.DataFrame:
    """Draw rows by a Metropolis chain that favors those with a small residual from a pilot fit.

    Each step proposes a row at random, and accepts it with probability
    ``min(1, exp(-(new loss - old loss) / temperature))``, where the loss ``1 - phi(r / sigma)``
    runs from 0 to 1. The chain is uniformly ergodic, and starts in its stationary distribution.

    Parameters
    ----------
    formula, data, kernel
        The pilot fit, as in `modereg`.
    size : int
        The length of the chain. A rejected proposal repeats the row.
    temperature : float
        Lower values favor rows near the fit more, and make the chain slower to mix.
    seed : int
        The random seed of the pilot fit and of the chain.

    Returns
    -------
    DataFrame
        The rows in the order visited, with their original index labels.
    """
    require_count("size", size, minimum=1)
    require_positive("temperature", temperature)
    options = Options(kernel=kernel, seed=seed)
    dataset = prepare_dataset(
        formula,
        data,
        get_caller_variables(),
        {},
        get_formula_functions(),
        is_joint=options.uses_joint_kernel,
    )
    with run_job("markov_sample", progress=True):
        pilot = FittedModel.from_dataset(dataset, options)
    residuals = pilot.training.residuals
    energies = pilot.loss.compute_values(residuals) / pilot.loss.scale**2 / temperature
    chain = _run_metropolis_chain(energies, size, np.random.default_rng(seed))
    return Table(data).take(np.flatnonzero(dataset.is_complete)[chain])


def _run_metropolis_chain(energies: Floats, size: int, rng: np.random.Generator) -> list[int]:
    """Return `size` indices from a stationary chain with weights ``exp(-energies)``."""
    row_count = len(energies)
    stationary_weights = np.exp(energies.min() - energies)
    current = int(rng.choice(row_count, p=stationary_weights / stationary_weights.sum()))
    proposals = rng.integers(row_count, size=size - 1)
    # An exponential draw exceeds an increase d in energy with probability min(1, exp(-d)).
    thresholds = rng.exponential(size=size - 1)
    chain = [current]
    for proposal, threshold in zip(proposals.tolist(), thresholds.tolist(), strict=True):
        if energies[proposal] - energies[current] < threshold:
            current = proposal
        chain.append(current)
    return chain
