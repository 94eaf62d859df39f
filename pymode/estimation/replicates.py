"""Bootstrap replicates of the default fit."""

from dataclasses import dataclass, replace
from functools import cached_property

from pymode.arrays import Floats
from pymode.estimation.chunks import StoredChunk
from pymode.estimation.correction import Corrector
from pymode.estimation.final_step import Linearization
from pymode.estimation.interval_rows import evaluate_rows
from pymode.estimation.scoring import TUNING_TOLERANCE, Scorer
from pymode.estimation.specification import FitState
from pymode.solver.working_response import WorkingResponse


@dataclass(frozen=True)
class ReplicateFitter:
    """Repeats the scoring and the correction under other weights, at fixed penalties.

    `scorer` has the wider prior of `Posterior`. A term that tuning shrank to 0 would not vary
    between replicates, although the data may not rule it out.
    """

    scorer: Scorer
    source: StoredChunk
    corrector: Corrector
    linearization: Linearization

    @property
    def case_weights(self) -> Floats:
        """The fitted rows' weights."""
        return self.source.chunk.prepared.case_weights

    @cached_property
    def _start_state(self) -> FitState:
        """The start of each replicate: the original data's optimum under the wider prior."""
        return _maximize_from(self.scorer, replace(self.linearization.state, spec=self.scorer.spec))

    def fit_replicate(self, factors: Floats) -> WorkingResponse:
        """Refit with each row's weight multiplied by `factors`, and return the working response."""
        batch = self.source.chunk.prepared
        sample = batch.sample.reweight_rows(batch.sample.weights * factors)
        chunk = self.source.chunk._replace(prepared=batch._replace(sample=sample))
        source = self.source._replace(chunk=chunk)
        state = _maximize_from(replace(self.scorer, source=source), self._start_state)
        rows = evaluate_rows(state, chunk)
        # A resample differs from the population by twice the variance of a sample.
        corrector = self.corrector._replace(row_count=self.corrector.row_count / 2)
        correction = corrector.correct_mode(state, rows, source)
        linearization = replace(self.linearization, state=state, correction=correction)
        case_weights = self.case_weights * factors
        return linearization.compute_working_response(rows, case_weights / case_weights.sum())


def _maximize_from(scorer: Scorer, state: FitState) -> FitState:
    """Return the state that maximizes the objective of `scorer`, starting from `state`."""
    iterate, _ = scorer.maximize_objective(scorer.evaluate_state(state), TUNING_TOLERANCE)
    return iterate.state
