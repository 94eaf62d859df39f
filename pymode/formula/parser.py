"""The formula parser: from text to linear terms, smooth terms, random effects and offsets."""

import ast
from collections.abc import Collection, Iterable
from dataclasses import replace

from pymode.formula.grouping_terms import (
    RandomEffectSpec,
    extract_random_effects,
    parse_fixed_effects,
    split_fixed_effects,
)
from pymode.formula.instruments import find_repeated_variables
from pymode.formula.parsed_formula import (
    Formula,
    Offset,
    ParsedTerm,
    SmoothSpec,
    TermFunctions,
    build_formula,
    classify_term,
    parse_offset,
)
from pymode.formula.scope import Scope
from pymode.formula.spelling import CATEGORICAL_FUNCTIONS, Spellings, canonicalize_term, match_call
from pymode.formula.syntax import (
    TermCodes,
    expand_terms,
    expand_without_intercept,
    find_subtractions,
    quote_name,
    split_sides,
    substitute_dot,
    wrap_powers,
)


def parse_formula(
    formula: str,
    scope: Scope,
    *,
    term_functions: TermFunctions,
    role_columns: Collection[str],
    is_joint: bool,
    known_factors: Iterable[str] = (),
) -> Formula:
    """Parse a two-sided formula.

    The extensions to patsy's syntax (bars, dots and powers) are rewritten as text. patsy then
    expands the formula's algebra, and each resulting term is classified.

    Parameters
    ----------
    formula
        The text, such as ``"y ~ s(x) + z | g"``.
    scope
        Resolves names to columns, and records the columns that are used.
    term_functions
        The functions that make smooth terms, with the keywords of each.
    role_columns
        The columns given as ``weights=``, ``groups=`` and so on, which a dot excludes.
    is_joint
        Whether a right side with no smooth term becomes one ``s()`` of all its linear factors.
    known_factors
        Codes whose spelling is used for any equivalent argument of a smooth term or an offset.
    """
    response, right_side = split_sides(formula)
    if not response or not right_side.strip():
        raise ValueError(f"formula needs a response and a right side, as in 'y ~ x': {formula!r}.")
    right_side, fixed_text = split_fixed_effects(right_side)
    absorbed = parse_fixed_effects(fixed_text)
    spellings = Spellings()
    right_side, effects_by_name = extract_random_effects(spellings.unify_operands(right_side))

    groupings = [effect.grouping for effect in effects_by_name.values()]
    excluded_columns = set(role_columns)
    for code in [response, *absorbed, *groupings]:
        excluded_columns.update(scope.compile_expression(code).columns)
    dot_codes = [quote_name(name) for name in scope.table.names if name not in excluded_columns]
    dot_text = " + ".join(dot_codes) or "1"
    right_side = substitute_dot(wrap_powers(right_side), f"({dot_text})")
    right_side = spellings.unify_operands(right_side)

    _validate_subtractions(right_side)
    terms = expand_terms(right_side)
    if canonicalize_term([response]) in map(canonicalize_term, terms):
        raise ValueError(f"The response {response} is also on the right side: remove it there.")

    factor_codes = [code for term in terms for code in term]
    slope_codes = [effect.slope for effect in effects_by_name.values() if effect.slope]
    argument_spellings = Spellings([*factor_codes, *slope_codes, *known_factors])
    parsed_terms = []
    regressors = []
    for term in terms:
        parsed_term = classify_term(term, term_functions, effects_by_name)
        parsed_term = _normalize_arguments(parsed_term, argument_spellings)
        if isinstance(parsed_term, SmoothSpec) and parsed_term.options.get("bs") == "'re'":
            parsed_term = _convert_to_random_effect(parsed_term, scope)
        parsed_terms.append(parsed_term)
        if not isinstance(parsed_term, RandomEffectSpec | Offset):
            regressors.append(term)
    parsed_formula = build_formula(
        _join_linear_terms(parsed_terms) if is_joint else parsed_terms,
        response=response,
        absorbed=[argument_spellings.unify_code(code) for code in absorbed],
    )
    return replace(parsed_formula, repeated_variables=find_repeated_variables(regressors, absorbed))


def parse_auxiliary_formula(
    argument_name: str,
    value: str,
    *,
    mode_formula: Formula,
    scope: Scope,
    term_functions: TermFunctions,
    role_columns: Collection[str],
) -> Formula | None:
    """Parse the `value` of ``spread=`` or ``skew=``, a one-sided formula; return None for "auto".

    The result always has an intercept. `mode_formula` is the model's main formula, and the later
    parameters are those of `parse_formula`.
    """
    if isinstance(value, str) and value == "auto":
        return None
    if not isinstance(value, str) or not value.strip().startswith("~"):
        raise ValueError(
            f'{argument_name} must be "auto" or a formula such as "~ s(x) + g", not {value!r}.'
        )
    two_sided = parse_formula(
        f"{mode_formula.response} {value} + 1",
        scope,
        term_functions=term_functions,
        role_columns=role_columns,
        is_joint=False,
        known_factors=mode_formula.factors,
    )
    if two_sided.offsets:
        raise ValueError(f"{argument_name} cannot have an offset(). Write its variable as a term.")
    # Share a fixed effect's factor, as the default spread does, so that `settings` reproduces it.
    effects = [
        replace(effect, is_fixed_factor=effect.group in mode_formula.absorbed)
        for effect in two_sided.random_effects
    ]
    text = two_sided.text.removeprefix(two_sided.response).strip()
    return replace(two_sided, response="", text=text, random_effects=effects)


def require_removable_offsets(
    subtracted_terms: Iterable[TermCodes], available_terms: Iterable[TermCodes]
) -> None:
    """Raise if a subtracted offset is not in `available_terms`, since that would have no effect."""
    available_keys = set(map(canonicalize_term, available_terms))
    for term in subtracted_terms:
        for code in filter(None, map(parse_offset, term)):
            if canonicalize_term(term) not in available_keys:
                negated = ast.unparse(ast.parse(f"-({code})"))
                raise ValueError(
                    f"Cannot remove {':'.join(term)}, which is not among the terms before it. A "
                    f"minus sign removes a term; to subtract {code}, write + offset({negated})."
                )


def _validate_subtractions(right_side: str) -> None:
    """Apply `require_removable_offsets` to each subtraction in `right_side`."""
    for subtraction in find_subtractions(right_side):
        subtrahend = right_side[subtraction.subtrahend]
        if "offset" in subtrahend:
            require_removable_offsets(
                subtracted_terms=expand_without_intercept(subtrahend),
                available_terms=expand_without_intercept(right_side[subtraction.minuend]),
            )


def _normalize_arguments(term: ParsedTerm, spellings: Spellings) -> ParsedTerm:
    """Give the factors of a smooth term or an offset the spelling that they have in other terms."""
    if isinstance(term, Offset):
        return Offset(spellings.unify_code(term.code))
    if isinstance(term, SmoothSpec):
        predictors = tuple(dict.fromkeys(map(spellings.unify_code, term.predictors)))
        by = spellings.unify_code(term.by) if term.by else None
        return replace(term, predictors=predictors, by=by)
    return term


def _convert_to_random_effect(smooth: SmoothSpec, scope: Scope) -> RandomEffectSpec:
    """Convert mgcv's ``bs="re"``: categorical predictors are the group, a numeric one the slope."""

    def is_categorical(code: str) -> bool:
        first_column = scope.columns[scope.compile_expression(code).columns[0]]
        is_declared = match_call(code, CATEGORICAL_FUNCTIONS) is not None
        return is_declared or first_column.dtype.kind not in "fiuMm"

    has_one_predictor = len(smooth.predictors) == 1
    groups = [code for code in smooth.predictors if is_categorical(code) or has_one_predictor]
    slopes = [code for code in (*smooth.predictors, smooth.by) if code and code not in groups]
    if not groups or len(slopes) > 1 or set(smooth.options) != {"bs"}:
        raise ValueError(
            f"{smooth.format_code(smooth.options)} needs a category, and takes at most one numeric "
            "predictor and no other option. Write (1 | g) for random intercepts, or (0 + x | g) "
            "for slopes."
        )
    slope = slopes[0] if slopes else None
    return RandomEffectSpec(group=":".join(groups), slope=slope, has_baseline=slope is None)


def _join_linear_terms(terms: list[ParsedTerm]) -> list[ParsedTerm]:
    """Replace the linear terms by one smooth of their factors, unless `terms` has a smooth."""
    linear_terms = [term for term in terms if isinstance(term, tuple) and term]
    if not linear_terms or any(isinstance(term, SmoothSpec) for term in terms):
        return terms
    predictors = tuple(dict.fromkeys(code for term in linear_terms for code in term))
    return [SmoothSpec("s", predictors), *(term for term in terms if term not in linear_terms)]
