"""For each number in conformance/spec/policy.py, the sound and the faulty kernel between which it lies.

Some numbers guard against bad luck, in the draws or in a kernel's roundings. Their cases have a seed that shows it.
"""

from . import bias, budget, calls, floor, ties

PINS = bias.PINS | budget.PINS | calls.PINS | floor.PINS | ties.PINS
