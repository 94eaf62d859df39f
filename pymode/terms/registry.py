"""The term classes, looked up by their names in formulas and in saved files."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pymode.formula.design import Design
from pymode.formula.frames import format_suggestion
from pymode.formula.model_frame import LinearLayout
from pymode.formula.parsed_formula import Formula
from pymode.options import Options
from pymode.terms.base import Term, TrainingData, normalize_key
from pymode.terms.constrained import ConstrainedSpline
from pymode.terms.fixed import FixedEffect
from pymode.terms.kernel import KernelSmooth
from pymode.terms.linear import LinearTerm
from pymode.terms.periodic import PeriodicSmooth
from pymode.terms.random import RandomEffect
from pymode.terms.request import iter_requests
from pymode.terms.smooth import SHARED_OPTIONS, Smooth
from pymode.terms.spline import SplineSmooth
from pymode.terms.tensor import InteractionSmooth, TensorSmooth

# A call becomes the first class that has its function's name and supports the request.
SMOOTHS: list[type[Smooth]] = [
    PeriodicSmooth,
    ConstrainedSpline,
    SplineSmooth,
    KernelSmooth,
    TensorSmooth,
    InteractionSmooth,
]

# By kind of term, the keys that files of earlier formats lack, with the values that those files
# imply. Any other missing key is an error.
DEFAULTS_OF_OLD_FILES: dict[str, dict[str, Any]] = {
    # Format 1
    "linear": {"lam_unit": 1.0},
    "kernel": {"k": None, "rotation": None, "trend": 0.0, "warps": []},
    # Format 5
    "fixed": {"levels": None},
    "spline": {"bridges": np.zeros(0)},
    "constrained": {"bridges": np.zeros(0)},
}


def get_formula_functions() -> dict[str, tuple[str, ...]]:
    """Return the names of the formula functions that create smooth terms, with their keywords."""
    keywords: dict[str, tuple[str, ...]] = {}
    for smooth_class in SMOOTHS:
        previous = keywords.get(smooth_class.function, SHARED_OPTIONS)
        keywords[smooth_class.function] = tuple(dict.fromkeys(previous + smooth_class.options))
    return keywords


def iter_penalized_terms(
    formula: Formula,
    design: Design,
    training: TrainingData,
    options: Options,
    response_scale: float,
) -> Iterator[Term]:
    """Yield the random effects of `formula`, and then its smooth terms."""
    for effect in formula.random_effects:
        yield from RandomEffect.iter_terms(effect, design, training, options.lam)
    for call in formula.smooths:
        for request in iter_requests(call, design, training, options):
            smooth_class = next(
                candidate
                for candidate in SMOOTHS
                if candidate.function == call.function and candidate.supports_request(request)
            )
            yield smooth_class.from_request(request, response_scale)


def restore_term(state: dict[str, Any], layout: LinearLayout) -> Term:
    """Rebuild a term of any kind from its saved `state`. Linear terms use `layout`."""
    kind = state["type"]
    term_classes: list[type[Term]] = [LinearTerm, FixedEffect, RandomEffect, *SMOOTHS]
    for term_class in term_classes:
        if term_class.kind == kind:
            defaults = DEFAULTS_OF_OLD_FILES.get(kind, {})
            return term_class.from_state(defaults | state | {"layout": layout})
    raise ValueError(
        f"This result has a term of the unknown kind {kind!r}. Upgrade pymode-regression to open "
        "it or, if it is a user-defined term, add its class to pymode.terms.registry.SMOOTHS."
    )


def require_known_keys(design: Design, penalized_terms: list[Term], options: Options) -> None:
    """Raise an error for a `lam`, `lengthscale` or `kernel` option that would have no effect."""
    calls = design.formula.smooths
    predictors = [name for call in calls for name in call.predictors]
    if options.lengthscale is not None and not predictors:
        raise ValueError(
            f"lengthscale={options.lengthscale!r} needs a kernel term, and the formula has none. "
            'Use s() or kernel="gaussian".'
        )
    if options.lam not in (None, 0) and not penalized_terms:
        raise ValueError(
            f"lam needs something to penalise: lam={options.lam!r}, but the model has no penalised "
            'term. Use s(), kernel= or penalty="l2".'
        )

    labels = [term.label for term in penalized_terms]
    labels += [call.label for call in calls]
    labels += [effect.label for effect in design.formula.random_effects]
    # Each item is an argument's name, its value, and the keys that it may have if it is a dict.
    pending: deque[tuple[str, Any, list[str]]] = deque()
    pending.append(("lam", options.lam, labels))
    pending.append(("kernel", options.kernel, labels))
    pending.append(("lengthscale", options.lengthscale, labels + predictors))
    for call in calls:
        pending.append(
            ("lengthscale", design.get_option_values(call).get("lengthscale"), predictors)
        )
    while pending:
        argument, value, valid_keys = pending.popleft()
        if not isinstance(value, Mapping):
            continue
        for key, entry in value.items():
            if normalize_key(key) not in map(normalize_key, valid_keys):
                raise KeyError(
                    f"{argument} has the unknown key {key!r}. "
                    f"{format_suggestion(str(key), valid_keys)}"
                )
            pending.append((argument, entry, predictors))  # a nested dict is by predictor
