"""Bugs with known answers, by which the diagnosis is measured. docs/measurements.md has the method.

A bug is a subclass of the engine's kernels, of a layer or of the engine, and its docstring is its mechanism.
Its labels follow from that mechanism and from the table of causes in docs/reports.md. They are set before
firstdiff sees the bug, and are never changed to fit its answer.
"""

from planted import held_back, kinds, long, ordinary, subtle

SETS = {"bugs": [*ordinary.BUGS, *kinds.BUGS, *subtle.BUGS], "held-back": held_back.BUGS, "long": long.BUGS}
