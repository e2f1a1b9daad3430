"""What differs between devices."""

from conformance.devices.accelerator import Accelerator
from conformance.devices.cpu import Device
from conformance.devices.xla import Xla
from conformance.workers.messages import Seat


def device_named(kind: str, seat: Seat | None = None) -> Device:
    return {"cpu": Device, "xla": Xla}.get(kind, Accelerator)(kind, seat or Seat())
