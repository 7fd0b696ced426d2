"""For each operator, a function of its name from a call to the checks that the outputs must pass."""

from moespec.spec.implementations import Implementations

CHECKS = Implementations(__name__)
