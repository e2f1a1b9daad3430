"""`conformance run` as one of torchrun's processes."""

import sys
from collections.abc import Callable
from importlib.metadata import version

from conformance.errors import UsageError
from conformance.isolation.cluster import Cluster, Member
from conformance.isolation.launcher import Launcher
from conformance.isolation.lifetime import die_with_parent
from conformance.isolation.remote import serve_as_agent
from conformance.matrix.load import Matrix
from conformance.version import VERSION


def take_part(matrix: Matrix, run: Callable[[Cluster], int], launcher: Launcher) -> int:
    """Rank 0 calls `run`, and the others lend it their machines. All return its exit status."""
    die_with_parent()
    agreement = {"matrix": matrix.digest, "suite version": VERSION, "torch version": version("torch")}
    member = Member.this(matrix.folder, agreement)
    if member.rank:
        return serve_as_agent(member, launcher)
    cluster, status = Cluster(member), 2
    try:
        cluster.gather_agents()
        status = run(cluster)
    except UsageError as error:
        # Said before the others exit, since torchrun then kills this process.
        print(f"conformance: error: {error}", file=sys.stderr)
    finally:
        sys.stdout.flush()
        cluster.dismiss(status)
    return status
