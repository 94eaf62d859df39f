"""The tuned hyperparameters of a fit, in the form of arguments to `modereg`."""

from typing import Any

from pymode.inference.fitted import FittedModel


def get_bandwidth(fit: FittedModel) -> float:
    """Return the modal kernel's bandwidth in the response's units."""
    if isinstance(fit.options.bandwidth, str):
        return fit.estimate.bandwidth * fit.units.unit
    return float(fit.options.bandwidth)  # exactly as given, without rounding from standardization


def get_lengthscale(fit: FittedModel) -> Any:
    """Return None, a number, a dict by predictor or, if terms share a predictor, a dict by term."""
    by_term = {
        term.label: term.settings["lengthscale"]
        for term in fit.curve.model.smooths
        if "lengthscale" in term.settings
    }
    pairs = [pair for lengthscales in by_term.values() for pair in lengthscales.items()]
    by_predictor = dict(pairs)
    has_shared_predictor = len(by_predictor) < len(pairs)
    return by_term if has_shared_predictor else _unwrap_single_value(by_predictor)


def get_penalty_weight(fit: FittedModel) -> Any:
    """Return lambda: None without penalized terms, a number for one, or a dict by term."""
    by_term = {term.label: term.lam * term.lam_unit for term in fit.curve.model.penalized_terms}
    return _unwrap_single_value(by_term)


def collect_settings(fit: FittedModel) -> dict[str, Any]:
    """Return the arguments with which `modereg` reproduces `fit`."""
    options = fit.options
    # Declaring a time series that was only detected would change the tuning of the default fit.
    keeps_requested_dependence = fit.estimate.dependence == "markov" and options.debias
    settings = {
        "kernel": _get_kernel(fit),
        "link": options.link,
        "modal_kernel": options.modal_kernel,
        "bandwidth": get_bandwidth(fit),
        "lengthscale": get_lengthscale(fit),
        "lam": get_penalty_weight(fit),
        "debias": options.debias,
        "penalty": options.penalty,
        "spread": fit.estimate.spread_formula,
        "skew": fit.design.skew.text if fit.design.skew else "auto",
        "response_type": options.response_type,
        "limits": options.limits,
        "dependence": options.dependence if keeps_requested_dependence else fit.estimate.dependence,
        "max_rank": options.max_rank,
        "seed": options.seed,
    }
    # Arguments such as weights= were given as a column name or as an array.
    for argument_name, column_name in fit.role_names.items():
        settings[argument_name] = column_name or fit.training.data.expand_role_values(argument_name)
    return settings


def _get_kernel(fit: FittedModel) -> Any:
    """Return the kernel that all smooth terms use, or a dict by term if they differ."""
    kernels_or_none = {term.name: term.settings.get("kernel") for term in fit.curve.model.smooths}
    kernels = {name: kernel for name, kernel in kernels_or_none.items() if kernel}
    first_kernel = next(iter(kernels.values()), fit.options.kernel)
    return first_kernel if all(kernel == first_kernel for kernel in kernels.values()) else kernels


def _unwrap_single_value(values: dict[str, float]) -> Any:
    """Return None if `values` is empty, its value if it has only one, and otherwise `values`."""
    return values if len(values) > 1 else next(iter(values.values()), None)
