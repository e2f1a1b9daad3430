"""What follows a kernel's named profiles: the search if they passed, and else the shrinking of one that failed."""

from collections.abc import Callable, Iterator, Sequence

from conformance.checking.checks import OF_THE_PLAIN_CALL
from conformance.checking.search.branches import Branches
from conformance.checking.search.explore import Search
from conformance.checking.search.shrinking import explained, point_like, point_named
from conformance.checking.search.space import space_of, within
from conformance.checking.search.tries import Tries
from conformance.checking.task import Task
from conformance.checking.verdict import ProfileReport, is_failure
from conformance.oracle.place import Place
from conformance.oracle.runs import CannotJudgeError
from conformance.spec.op import OtherProblem, Profile, SearchedProfile
from conformance.spec.severity import rank
from conformance.spec.space import SEARCH

_MOST_TO_SHRINK = 3  # a profile may have values that no input of the search has


def search_after(
    named: Sequence[ProfileReport],
    task: Task,
    device: str,
    world_size: int,
    place: Place,
    examine: Callable[[Profile], ProfileReport],
    branches: Branches,
) -> Iterator[ProfileReport]:
    op, ran = task.op, [each for each in named if each.result]
    failing = [each for each in ran if is_failure(each, task.config)]
    failed = {name for each in failing for name in each.checks_failed}
    if not ran or ran[0].refusal or ran[0].checks_failed & OF_THE_PLAIN_CALL.keys():
        return
    try:
        if obstacle := _obstacle(task, device, world_size):
            raise CannotJudgeError(obstacle)
        space = within(space_of(task, device, place), op, task.config.limits, failed, task.config.effort)
    except CannotJudgeError as error:
        yield ProfileReport(SEARCH, 0, untried={SEARCH: str(error)})
        return
    if not space.factors:
        yield ProfileReport(SEARCH, 0, untried=space.untried)
        return
    tries = Tries(task, space, examine, named, place)
    wrong = {each.profile for each in failing if each.checks_failed & OF_THE_PLAIN_CALL.keys()}
    if not wrong:
        yield from Search(tries).explore(branches)
    profiles = (each for each in op.profiles if each.name in wrong and not isinstance(each, OtherProblem))
    for profile in sorted(profiles, key=lambda each: rank(op.severity_of(each)))[:_MOST_TO_SHRINK]:
        if tries.fails(point := point_like(profile, op, space)):
            yield ProfileReport(profile.name, 0, when=explained(point, tries).when)
            return


def profiles_named(names: Sequence[str], task: Task, device: str, place: Place) -> list[Profile]:
    """Those that a search has found, made again from their names."""
    space = space_of(task, device, place) if names else None
    return [SearchedProfile(space.base, [*point_named(name, task.op, space).values()]) for name in names if space]


def _obstacle(task: Task, device: str, world_size: int) -> str | None:
    reasons = {
        "it is skipped": SEARCH in task.config.limits.skip_profiles,
        "it runs only at world size 1": world_size > 1 or bool(task.op.shards),
        "XLA would compile each of its shapes": device == "xla",
        "it cannot judge an op that draws its own random numbers": task.op.recover is not None,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
