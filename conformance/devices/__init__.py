"""What differs between devices."""

from conformance.devices.accelerator import Accelerator
from conformance.devices.base import Device
from conformance.devices.cpu import Cpu
from conformance.devices.xla import Xla
from conformance.spec.cell import Seat

_CLASSES: dict[str, type[Device]] = {"cpu": Cpu, "xla": Xla}


def device_named(kind: str, seat: Seat | None = None) -> Device:
    return _CLASSES.get(kind, Accelerator)(kind, seat or Seat())
