"""A wrapper for patsy's stateful transforms, which makes their state serializable.

This is the only module that relies on patsy's internals: its transforms cannot be pickled, so
their attributes are copied. The tests of saved files fail if those attributes change.
"""

from typing import Any

import numpy as np

from pymode.formula.functions import Poly
from pymode.formula.sketch import QuantileSketch

# The attribute in which a function such as `patsy.center` holds the class of its transform.
TRANSFORM_ATTRIBUTE = "__patsy_stateful_transform__"


class StatefulTransform:
    """One call of a stateful transform in a formula. It is fitted to the first rows it receives."""

    def __init__(self, function: Any) -> None:
        transform_class = getattr(function, TRANSFORM_ATTRIBUTE)
        self._transform = transform_class()
        self.is_fitted = False

    @property
    def transform_class(self) -> type:
        """The class of the wrapped transform."""
        return type(self._transform)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Return the transformed values. The first call also fits the transform."""
        if not self.is_fitted:
            self._transform.memorize_chunk(*args, **kwargs)
            self._transform.memorize_finish()
            self.is_fitted = True
        return self._transform.transform(*args, **kwargs)

    def fit_from_sketch(self, sketch: QuantileSketch, *args: Any, **kwargs: Any) -> None:
        """Fit the transform, given a `sketch` of its first argument and its other arguments."""
        values = sketch.generate_values()
        self(values, *args, **kwargs)  # a full call, since `transform` validates some arguments
        if isinstance(self._transform, Poly):  # its columns must have unit norm over all the rows
            self._transform.mapping *= np.sqrt(len(values) / sketch.count)

    def __getstate__(self) -> tuple[type, dict[str, Any], bool]:
        return self.transform_class, self.get_state(), self.is_fitted

    def __setstate__(self, state: tuple[type, dict[str, Any], bool]) -> None:
        transform_class, attributes, self.is_fitted = state
        self._transform = transform_class()
        vars(self._transform).update(attributes)

    def get_state(self) -> dict[str, Any]:
        """Return the attributes of the wrapped transform."""
        return dict(vars(self._transform))

    def restore_state(self, state: dict[str, Any]) -> None:
        """Set the attributes from the result of `get_state`, and mark the transform as fitted."""
        vars(self._transform).update(state)
        self.is_fitted = True
