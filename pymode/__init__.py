"""Modal regression: the most likely value of a response, from an R-style formula."""

from pymode import datasets
from pymode.api import load, modereg, multimodereg
from pymode.dependence.gap import spectral_gap
from pymode.estimation.kernel_fit.bandwidth_rules import theorem2_schedule
from pymode.markov import markov_sample
from pymode.results.comparison import compare
from pymode.results.modal import ModalResults
from pymode.results.multimodal import MultiModalResults

__version__ = "0.2.0"
__all__ = [
    "ModalResults",
    "MultiModalResults",
    "compare",
    "datasets",
    "load",
    "markov_sample",
    "modereg",
    "multimodereg",
    "spectral_gap",
    "theorem2_schedule",
]
