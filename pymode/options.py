"""The options of a fit, and the validation of arguments."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from pymode.kernels.modal import MODAL_KERNELS
from pymode.kernels.predictor import KERNELS
from pymode.solver.links import LINKS
from pymode.solver.norms import NORMS, Norm

BANDWIDTH_RULES = ("auto", "ccv", "plugin", "theory")
DEPENDENCE_KINDS = ("auto", "none", "markov")
RESPONSE_TYPES = ("auto", "continuous", "discrete")
MISSING_POLICIES = ("drop", "raise")


@dataclass(frozen=True)
class Options:
    """The arguments of `modereg` that configure the estimator, validated on construction.

    The docstring of `modereg` describes them.
    """

    kernel: Any = None
    link: str = "identity"
    modal_kernel: str = "gaussian"
    bandwidth: float | str = "auto"
    lengthscale: Any = None
    lam: Any = None
    debias: bool = True
    penalty: str = "rkhs"
    response_type: str = "auto"
    limits: str | Sequence[float | None] = "auto"
    dependence: str = "none"
    max_rank: int | None = None
    seed: int = 0
    n_jobs: int = 1
    progress: bool = False

    def __post_init__(self) -> None:
        kernels = self.kernel.values() if isinstance(self.kernel, Mapping) else [self.kernel]
        for kernel in kernels:
            require_kernel(kernel)
        require_choice("link", self.link, LINKS)
        require_choice("modal_kernel", self.modal_kernel, MODAL_KERNELS)
        require_choice("penalty", self.penalty, NORMS)
        require_choice("dependence", self.dependence, DEPENDENCE_KINDS)
        if isinstance(self.bandwidth, str):
            require_choice("bandwidth", self.bandwidth, BANDWIDTH_RULES)
        else:
            require_positive("bandwidth", self.bandwidth)
        if not isinstance(self.debias, bool | np.bool_):
            raise TypeError(f"debias must be True, False or None, not {self.debias!r}.")
        require_choice("response_type", self.response_type, RESPONSE_TYPES)
        is_auto = isinstance(self.limits, str) and self.limits == "auto"
        has_limit = not is_auto and np.isfinite(_parse_limits(self.limits)).any()
        if not self.debias and (has_limit or self.response_type == "discrete"):
            raise ValueError(
                'limits= and response_type="discrete" are part of the likelihood, and need '
                f"debias=True; got limits={self.limits!r} and response_type={self.response_type!r} "
                "with debias=False."
            )
        if self.max_rank is not None:
            require_count("max_rank", self.max_rank, minimum=1)
        require_count("seed", self.seed, minimum=0)
        if not isinstance(self.n_jobs, Integral) or self.n_jobs == 0:
            raise ValueError(
                f"n_jobs must be a number of workers, or -1 for all cores, not {self.n_jobs!r}."
            )

    @property
    def declared_limits(self) -> tuple[float, float] | None:
        """The (lower, upper) `limits`, infinite where they are None; None for "auto"."""
        return None if isinstance(self.limits, str) else _parse_limits(self.limits)

    @property
    def norm(self) -> Norm:
        """The norm that `penalty` selects."""
        return NORMS[self.penalty]

    @property
    def uses_joint_kernel(self) -> bool:
        """Whether a formula without ``s()`` is fitted as one kernel term of all its predictors."""
        return not isinstance(self.kernel, Mapping) and self.kernel not in (None, "linear")


def require_choice(argument: str, value: Any, choices: Collection[Any]) -> None:
    """Raise ValueError unless `value`, passed as `argument`, is one of `choices`."""
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{argument} must be one of {list(choices)}, not {value!r}.")


def _parse_limits(limits: Any) -> tuple[float, float]:
    """Return `limits` as two floats, with infinity for None. Raise ValueError if it is invalid."""
    match np.asarray(limits, dtype=object).tolist():
        case [Real() | None as lower, Real() | None as upper]:
            floor = -np.inf if lower is None else float(lower)
            cap = np.inf if upper is None else float(upper)
            if floor < cap:
                return floor, cap
    raise ValueError(
        f'limits must be "auto" or (lower, upper), with lower < upper and None for no limit, not '
        f"{limits!r}."
    )


def require_kernel(kernel: Any) -> None:
    """Raise ValueError unless `kernel` is None, a callable or the name of a predictor kernel."""
    if isinstance(kernel, str) and kernel in MODAL_KERNELS and kernel not in KERNELS:
        raise ValueError(
            f"kernel={kernel!r} is a kernel on the residuals: pass modal_kernel={kernel!r}. "
            f"kernel= is the kernel on the predictors, one of {list(KERNELS)}."
        )
    if not callable(kernel):
        require_choice("kernel", kernel, [None, "spline", *KERNELS])


def require_positive(argument: str, value: Any, allow_zero: bool = False) -> float:
    """Return `value` as a float. Raise unless it is finite and positive, or 0 with `allow_zero`."""
    if isinstance(value, bool | Mapping) or not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, not {value!r}.")
    number = float(value)
    if not np.isfinite(number) or number < 0 or (number == 0 and not allow_zero):
        raise ValueError(f"{argument} must be a finite, positive number, not {value!r}.")
    return number


def require_count(argument: str, value: Any, minimum: int) -> None:
    """Raise ValueError unless `value` is an integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{argument} must be a whole number of at least {minimum}, not {value!r}.")


def require_alpha(alpha: float) -> None:
    """Raise ValueError unless the significance level `alpha` is in (0, 1)."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, as 0.05 for 95%; it is {alpha!r}.")
