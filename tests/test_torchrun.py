"""Two torchrun agents on loopback, each in a folder of its own, as two machines would be."""

import contextlib
import socket

import psutil
import pytest

from .support import Project, running, wait_until

MATRIX = """
    dtypes: [fp32, fp16, bf16]
    autocast: off
    devices: cpu
    world_sizes: 2
    kernels: {name: mine, op: layer_norm, target: "kernels.py:norm", supports: {skip_profiles: [many_rows, tall]}}
"""


@contextlib.contextmanager
def two_machines(project, body):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    machines = [Project(project.folder / f"node{index}") for index in range(2)]
    with contextlib.ExitStack() as stack:
        agents = []
        for index, machine in enumerate(machines):
            machine.norm(body)
            machine.write("matrix.yaml", MATRIX)
            launch = ["--nnodes=2", f"--node-rank={index}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            command = [*launch, "-m", "conformance", "run", "--no-advice"]
            agents.append(stack.enter_context(machine.start(*command, module="torch.distributed.run")))
            stack.callback(agents[-1].kill)
        yield machines, agents


@pytest.mark.thorough
def test_a_crash_on_the_other_machine_costs_one_cell(project):
    body = """
        print(rank, __file__, file=open("calls", "a"))
        if rank == 1 and x.dtype == torch.float16:
            os.abort()
    """
    with two_machines(project, body) as (machines, agents):
        for agent in agents:
            agent.communicate(timeout=240)
    cells = machines[0].results()["cells"]
    assert [cell["status"] for cell in cells] == ["pass", "crash", "pass"]
    assert "rank 1 was killed by SIGABRT" in cells[1]["reason"]
    assert cells[0]["notes"] == ["ranks on 2 machines"]
    assert [agent.returncode for agent in agents] == [1, 1]
    for rank, machine in enumerate(machines):
        assert set((machine.folder / "calls").read_text().splitlines()) == {f"{rank} {machine.folder}/kernels.py"}
    assert not (machines[1].folder / "reports").exists()


@pytest.mark.thorough
def test_a_machine_that_dies_ends_the_run_and_is_named(project):
    body = """
        if x.dtype == torch.float16:
            open("reached", "w")
            time.sleep(600)
    """
    with two_machines(project, body) as (machines, agents):
        wait_until((machines[1].folder / "reached").exists)
        descendants = [child for agent in agents for child in psutil.Process(agent.pid).children(recursive=True)]
        agents[1].kill()
        _, stderr = agents[0].communicate(timeout=120)
    assert agents[0].returncode != 0
    assert "rank 1, on node 1, has died" in stderr
    results = machines[0].results()
    assert (results["complete"], [cell["status"] for cell in results["cells"]]) == (False, ["pass", *["not_run"] * 2])
    wait_until(lambda: not any(map(running, descendants)), 30)
