"""Frozen code with which results of earlier releases load and give their original numbers.

``format1.py`` converts format 1 (release 0.1.0) to format 5, and ``format5.py`` converts format 5
(release 0.2.0) to format 6. Those releases modeled the noise differently; ``format5_outcomes.py``
and the modules that it imports evaluate that model. Do not update any of this to follow the current
estimator: the files in tests/saved pin its results.
"""
