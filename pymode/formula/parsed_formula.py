"""The parsed form of a formula, and its construction from a list of terms."""

import ast
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pymode.formula.grouping_terms import (
    RandomEffectSpec,
    deduplicate_random_effects,
    format_random_effects,
)
from pymode.formula.spelling import CATEGORICAL_FUNCTIONS, match_call, unwrap_calls
from pymode.formula.syntax import TermCodes, escape_operators

# The name of each function that makes a smooth term, with the keywords that it accepts.
TermFunctions = Mapping[str, Collection[str]]
PATSY_BASES = ("cr(", "cc(", "bs(")  # a te() of these is patsy's own, and not a smooth term
MGCV_DEFAULT_BASES = ("tp", "ts", "cr", "cs", "ps")  # values of bs= that give the default smooth
MGCV_BASES = (*MGCV_DEFAULT_BASES, "cc", "cp", "re")
CYCLIC_BASIS_CODES = ("'cc'", "'cp'")


@dataclass(frozen=True)
class SmoothSpec:
    """A smooth term as written in a formula, such as ``s(x, by=g, k=5)``.

    Attributes
    ----------
    function : str
        The name of its function, such as ``"s"``.
    predictors : tuple of str
        The code of each positional argument.
    by : str or None
        The code of ``by=``.
    options : dict
        The code of each other keyword argument, by name.
    label_options : tuple of str
        The options that appear in `label`, to distinguish two terms of the same predictors.
    """

    function: str
    predictors: tuple[str, ...]
    by: str | None = None
    options: dict[str, str] = field(default_factory=dict)
    label_options: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """The term's name, which omits its hyperparameters."""
        return self.format_code({name: self.options[name] for name in self.label_options})

    @property
    def periodic_options(self) -> dict[str, str]:
        """The options that make the term periodic; empty if it is not."""
        return {
            name: code
            for name, code in self.options.items()
            if name == "period" or code in CYCLIC_BASIS_CODES
        }

    def format_code(self, options: dict[str, str]) -> str:
        """Return the code of the term, with `options` instead of its own."""
        keywords = ({"by": self.by} if self.by else {}) | options
        arguments = [*self.predictors, *(f"{name}={code}" for name, code in keywords.items())]
        return f"{self.function}({', '.join(arguments)})"


@dataclass(frozen=True)
class Offset:
    """A term ``offset(code)``, whose coefficient is 1."""

    code: str


type ParsedTerm = TermCodes | SmoothSpec | RandomEffectSpec | Offset


@dataclass(frozen=True)
class Formula:
    """A parsed formula.

    Attributes
    ----------
    response : str
        The code of the left side; empty for a one-sided formula.
    linear : list of tuple
        The factor codes of each linear term; ``()`` is the intercept.
    smooths : list of SmoothSpec
        The smooth terms.
    text : str
        The normalized formula, which parses to the same terms.
    random_effects : list of RandomEffectSpec
        The random intercepts and slopes.
    offsets : list of str
        The code of each offset.
    absorbed : list of str
        The code of each fixed effect after the bar. Each is also in `linear`, unless it is one of
        the `high_cardinality_effects`.
    repeated_variables : list of str
        The variables that are on both sides of the bar. Not saved.
    """

    response: str
    linear: list[TermCodes]
    smooths: list[SmoothSpec]
    text: str
    random_effects: list[RandomEffectSpec] = field(default_factory=list)
    offsets: list[str] = field(default_factory=list)
    absorbed: list[str] = field(default_factory=list)
    repeated_variables: list[str] = field(default_factory=list)

    @property
    def population_factors(self) -> list[str]:
        """The code of every factor on the right side, except the `groupings`."""
        codes = [code for smooth in self.smooths for code in smooth.predictors]
        codes += [code for term in self.linear for code in term]
        codes += [smooth.by for smooth in self.smooths if smooth.by]
        codes += [effect.slope for effect in self.random_effects if effect.slope]
        return list(dict.fromkeys(codes + self.offsets + self.absorbed))

    @property
    def high_cardinality_effects(self) -> list[str]:
        """The code of each fixed effect that has too many levels to be a linear term."""
        return [code for code in self.absorbed if (code,) not in self.linear]

    @property
    def groupings(self) -> list[str]:
        """The code of each grouping factor of the random effects."""
        return list(dict.fromkeys(effect.grouping for effect in self.random_effects))

    @property
    def factors(self) -> list[str]:
        """The code of every factor on the right side."""
        return self.population_factors + self.groupings


def build_formula(
    terms: Iterable[ParsedTerm], *, response: str = "", absorbed: Sequence[str] = ()
) -> Formula:
    """Return the formula of terms that are already parsed. Their factors' codes are not changed.

    Parameters
    ----------
    terms
        Each is a tuple of factor codes (a linear term, or ``()`` for the intercept), a
        `SmoothSpec`, a `RandomEffectSpec` or an `Offset`. The main effect of each ``by=`` is added
        if it is missing.
    response
        The code of the response; empty for a one-sided formula.
    absorbed
        The code of each fixed effect.
    """
    # Fixed effects come first, so that it is the other terms that are dropped as collinear.
    linear_terms: list[TermCodes] = [(code,) for code in absorbed]
    smooth_terms = []
    effects = []
    offsets = []
    summands = []
    for term in terms:
        match term:
            case SmoothSpec():
                smooth_terms.append(term)
                summands.append(term.format_code(term.options))
            case RandomEffectSpec():
                effects.append(term)
            case Offset():
                offsets.append(term.code)
                summands.append(f"offset({term.code})")
            case _:
                linear_terms.append(term)
                summands.append(":".join(map(escape_operators, term)))
    # The stable sort moves the intercept to the front, and changes nothing else.
    linear_terms = sorted(dict.fromkeys(linear_terms), key=bool)
    for smooth in smooth_terms:
        if smooth.by and not has_main_effect(linear_terms, smooth.by):
            linear_terms.append((smooth.by,))
            summands.append(escape_operators(smooth.by))

    right_side = " + ".join(filter(None, summands + format_random_effects(effects))) or "1"
    if () not in linear_terms:
        right_side += " - 1"
    if absorbed:
        right_side += f" | {' + '.join(absorbed)}"
    return Formula(
        response=response,
        linear=linear_terms,
        smooths=_ensure_unique_labels(smooth_terms),
        text=f"{response} ~ {right_side}".strip(),
        random_effects=deduplicate_random_effects(effects),
        offsets=offsets,
        absorbed=list(absorbed),
    )


def build_from_patsy_terms(
    response: str, terms: list[TermCodes], term_functions: TermFunctions
) -> Formula:
    """Return the formula of `terms` in patsy's syntax, without `parse_formula`'s extensions."""
    parsed_terms = [classify_term(term, term_functions, effects_by_name={}) for term in terms]
    return build_formula(parsed_terms, response=response)


def has_main_effect(terms: Iterable[TermCodes], code: str) -> bool:
    """Return whether `code` is one of `terms`, apart from any ``C()`` or ``I()`` around either."""
    wrappers = (*CATEGORICAL_FUNCTIONS, "I")
    variable = unwrap_calls(code, wrappers)
    return any(len(term) == 1 and unwrap_calls(term[0], wrappers) == variable for term in terms)


def classify_term(
    term: TermCodes, term_functions: TermFunctions, effects_by_name: Mapping[str, RandomEffectSpec]
) -> ParsedTerm:
    """Return `term` as an offset, a random effect or a smooth term, or unchanged if it is linear.

    `effects_by_name` has the random effect of each placeholder from `extract_random_effects`.
    """
    for code in term:
        parsed_term: ParsedTerm | None
        if offset_code := parse_offset(code):
            parsed_term = Offset(offset_code)
        elif code in effects_by_name:
            parsed_term = effects_by_name[code]
        else:
            parsed_term = _parse_smooth(code, term_functions)
        if parsed_term is None:
            continue
        if len(term) > 1:
            raise ValueError(
                f"{format_term(term, effects_by_name)}: a smooth, a random effect or an offset "
                "cannot be crossed with another term. Use s(x, by=g) for a smooth in each group, "
                "or te(x, z) for a surface."
            )
        return parsed_term
    return term


def format_term(term: TermCodes, effects_by_name: Mapping[str, RandomEffectSpec]) -> str:
    """Return the text of `term`, with each random effect's label instead of its placeholder."""
    return ":".join(
        effects_by_name[code].label if code in effects_by_name else code for code in term
    )


def parse_offset(code: str) -> str | None:
    """Return the argument of `code` if it is a call of ``offset()``."""
    call = match_call(code, ["offset"])
    if call is None or len(call.args) != 1 or call.keywords:
        return None
    return ast.unparse(call.args[0])


def _parse_smooth(code: str, term_functions: TermFunctions) -> SmoothSpec | None:
    """Return the smooth term that `code` specifies, or None if it is another kind of factor."""
    function, bracket, _ = code.partition("(")
    if not bracket or function not in term_functions:
        return None
    call = ast.parse(code, mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        return None
    predictors = tuple(dict.fromkeys(ast.unparse(argument) for argument in call.args))
    if function == "te" and any(predictor.startswith(PATSY_BASES) for predictor in predictors):
        return None

    options = {str(keyword.arg): ast.unparse(keyword.value) for keyword in call.keywords}
    if not call.args or not set(options) <= set(term_functions[function]):
        raise ValueError(
            f"{code} must have at least one predictor, and takes only the options "
            f"{', '.join(term_functions[function])}."
        )
    if any(map(str.isdigit, predictors)):
        raise ValueError(f"{code} has a number among its predictors. For its size, write k=.")
    basis_codes = [repr(name) for name in (MGCV_BASES if function == "s" else MGCV_DEFAULT_BASES)]
    if "bs" in options and options["bs"] not in basis_codes:
        raise ValueError(f"bs= in {code} must be one of {', '.join(basis_codes)}.")
    by = options.pop("by", None)
    return SmoothSpec(function=function, predictors=predictors, by=by, options=options)


def _ensure_unique_labels(smooth_terms: list[SmoothSpec]) -> list[SmoothSpec]:
    """Add the periodic options to each label that is repeated; raise if duplicates remain."""
    label_counts = Counter(smooth.label for smooth in smooth_terms)
    smooth_terms = [
        replace(smooth, label_options=tuple(smooth.periodic_options))
        if label_counts[smooth.label] > 1
        else smooth
        for smooth in smooth_terms
    ]
    for label, count in Counter(smooth.label for smooth in smooth_terms).items():
        if count > 1:
            raise ValueError(
                f"The formula has two smooth terms of the same predictors, {label}: keep one."
            )
    return smooth_terms
