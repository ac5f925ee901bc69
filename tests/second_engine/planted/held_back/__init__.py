"""A second set of bugs, on other models, which played no part in the making of the diagnosis.

Its figures mean that only as long as nobody tunes the diagnosis on it.
"""

from planted.held_back import kinds, ordinary, subtle

BUGS = [*ordinary.BUGS, *kinds.BUGS, *subtle.BUGS]
