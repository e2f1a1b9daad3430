"""The groups of workers that one process keeps warm."""

from dataclasses import replace

from conformance.isolation.group import Group, GroupPlan, Outcome, Site
from conformance.isolation.messages import Request


class Pool:
    def __init__(self, site: Site, timeout: float, most_warm_groups: int) -> None:
        self._site, self._timeout, self._most_warm_groups = site, timeout, most_warm_groups
        self._groups: dict[GroupPlan, Group] = {}  # the least recently used first
        self._hung_starts: dict[GroupPlan, Outcome] = {}  # each further try would cost minutes

    def request(self, plan: GroupPlan, request: Request) -> Outcome:
        if hung := self._hung_starts.get(replace(plan, tenant=None)):
            return hung
        if plan in self._groups and not self._groups[plan].alive:
            self._retire(plan)
        if plan not in self._groups:
            if len(self._groups) >= self._most_warm_groups:
                self._retire(next(iter(self._groups)))
            self._groups[plan] = Group(self._site, plan)
        self._groups[plan] = group = self._groups.pop(plan)
        outcome = group.request(request, self._timeout)
        if self._site.cluster:
            self._site.cluster.require_everyone()  # or a kernel would be blamed for a machine's death
        if outcome.mishap and outcome.mishap.status == "timeout" and not outcome.started:
            self._hung_starts[replace(plan, tenant=None)] = outcome
        if outcome.mishap or outcome.spent:
            self._retire(plan)
        return outcome

    def close(self) -> None:
        for plan in list(self._groups):
            self._retire(plan)

    def _retire(self, plan: GroupPlan) -> None:
        self._groups.pop(plan).close()
