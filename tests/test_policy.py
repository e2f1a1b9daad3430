"""No number of the policy can move far without accusing a sound kernel or missing a faulty one."""

import pytest

from conformance.spec import policy

from .pins import PINS
from .pins._tools import outcome

pytestmark = pytest.mark.quick
each_number = pytest.mark.parametrize(("name", "pin"), PINS.items(), ids=list(PINS))


def test_every_number_is_pinned():
    assert PINS.keys() == policy.__annotations__.keys()


@each_number
def test_the_default_lies_between_its_neighbours(name, pin):
    assert min(pin.tighter, pin.looser) < getattr(policy, name) < max(pin.tighter, pin.looser)


@each_number
def test_the_default_clears_the_sound_kernel(name, pin):
    assert outcome(verdict := pin.sound()) == pin.cleared, verdict


@each_number
def test_a_tighter_value_accuses_the_sound_kernel(name, pin, monkeypatch):
    monkeypatch.setattr(policy, name, pin.tighter)
    assert outcome(verdict := pin.sound()) == pin.accused, verdict


@each_number
def test_the_default_catches_the_faulty_kernel(name, pin):
    assert outcome(verdict := pin.faulty()) == pin.caught, verdict


@each_number
def test_a_looser_value_misses_the_faulty_kernel(name, pin, monkeypatch):
    monkeypatch.setattr(policy, name, pin.looser)
    assert outcome(verdict := pin.faulty()) == pin.missed, verdict
