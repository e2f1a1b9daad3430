"""The groups of workers that one pytest process keeps warm."""

from conformance.workers.group import Group, Outcome, Site
from conformance.workers.messages import JudgeCell


class Pool:
    def __init__(self, site: Site, timeout: float, most_warm_groups: int) -> None:
        self._site, self._timeout, self._most_warm_groups = site, timeout, most_warm_groups
        self._groups: dict[object, Group] = {}  # the least recently used first

    def request(self, job: JudgeCell, message: object) -> Outcome:
        """Send `message` to the group that serves `job`'s kernel, device and world size."""
        cell, kernel = job.cell, job.kernel
        # Kernels from different modules never share a process: importing one may patch torch.
        key = (kernel.env, kernel.source and (kernel.source.folder, kernel.source.module), cell.device, cell.world_size)
        if key in self._groups and not self._groups[key].alive:
            self._retire(key)
        if key not in self._groups:
            if len(self._groups) >= self._most_warm_groups:
                self._retire(next(iter(self._groups)))
            self._groups[key] = Group(self._site, kernel.env, cell.device, cell.world_size)
        self._groups[key] = group = self._groups.pop(key)
        outcome = group.request(message, self._timeout)
        if self._site.cluster:
            self._site.cluster.require_everyone()  # or a kernel would be blamed for a machine's death
        # After an exception a device or a process group may be left in any state.
        if outcome.mishap or outcome.bloated or any(report.raised for report in outcome.reports):
            self._retire(key)
        return outcome

    def close(self) -> None:
        for key in list(self._groups):
            self._retire(key)

    def _retire(self, key: object) -> None:
        self._groups.pop(key).close()
