"""Runs that are killed, split or short of disk."""

import json
import resource
import signal

import pytest

from conformance.cli.main import main
from conformance.results.files import write_results
from conformance.results.model import Shard

from .samples import failing_cell, passing_cell, results_of
from .support import wait_until

MATRIX = """
    dtypes: [fp32, fp16, bf16]
    autocast: off
    devices: cpu
    world_sizes: 1
    kernels: {name: mine, op: layer_norm, target: "kernels.py:norm", supports: {skip_profiles: [many_rows, tall]}}
"""


@pytest.mark.thorough
def test_a_killed_run_resumes_until_a_module_that_its_kernel_imports_changes(project):
    body = """
        import helper
        print(x.dtype, file=open("calls", "a"))
        while x.dtype == torch.bfloat16 and os.path.exists("hang"):
            time.sleep(1)
    """
    project.norm(body)
    project.write("matrix.yaml", MATRIX)
    project.write("helper.py", "")
    project.env.pop("TORCHINDUCTOR_CACHE_DIR", None)  # which this process's torch has set
    hang, calls = project.write("hang", ""), project.folder / "calls"
    results = project.folder / "reports/latest/results.json"

    def resume():
        calls.unlink()
        done = project.run("run", "--resume", "-n1")
        assert (done.returncode, project.results()["complete"]) == (0, True)
        assert [cell["status"] for cell in project.results()["cells"]] == ["pass"] * 3
        return set(calls.read_text().split()), done.stderr

    with project.start("run", "-n1") as run:
        wait_until(lambda: results.exists() and results.read_text().count('"status":"not_run"') == 1)
        run.send_signal(signal.SIGKILL)
    assert not project.results()["complete"]
    hang.unlink()
    project.env["TMPDIR"] = str(project.write("other/file", "").parent)
    assert resume()[0] == {"torch.bfloat16"}
    project.write("helper.py", "edited = True")
    called, said = resume()
    assert (len(called), "helper.py has changed" in said) == (3, True)
    project.env["TORCH_SHOW_CPP_STACKTRACES"] = "0"
    called, said = resume()
    assert (len(called), "the variable TORCH_SHOW_CPP_STACKTRACES has changed" in said) == (3, True)
    project.write("matrix.yaml", MATRIX.replace("tall]", "tall, wide]"))
    called, said = resume()
    assert (len(called), "the matrix has changed" in said) == (3, True)


@pytest.mark.parametrize("room", [10_000, 20_000])  # too little for a worker's files, and for the results
def test_a_full_disk_spoils_no_earlier_results(project, room):
    project.norm("")
    project.write("matrix.yaml", MATRIX)
    earlier = project.folder / "reports/latest/results.json"
    write_results(results_of(failing_cell()), earlier)
    content = earlier.read_bytes()
    done = project.run("run", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert (done.returncode, "cannot write" in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert earlier.with_name("results.previous.json").read_bytes() == content
    assert main(["gate", str(earlier.with_name("results.previous.json")), str(earlier)]) != 0


def test_shards_add_up_to_the_whole(project, capsys):
    project.norm("y = y + (x.dtype == torch.float16)")
    project.write("matrix.yaml", MATRIX.replace("devices: cpu", "devices: [cpu, npu]"))
    statuses = [project.run("run", f"--shard={i}/2", f"--out=part{i}", "--require=cpu").returncode for i in (1, 2)]
    assert statuses == [0, 1]
    parts = [str(project.folder / name) for name in ("part1", "part2")]
    assert main(["report", *parts, "--out", str(project.folder / "whole")]) == 0
    whole = project.results("whole")
    assert (len(whole["cells"]), whole["complete"], whole["shard"]) == (6, True, None)
    assert list(whole["scripts"]) == ["repro/layer_norm-mine-fp16-off-cpu-1.py"]
    assert str(project.folder) not in json.dumps(whole)
    assert main(["report", parts[1], "--out", str(project.folder / "half")]) == 2
    assert "shard 1/2 is missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ({"shard": Shard(index=2, count=2, matrix="other")}, "different matrices or kernels"),
        ({"shard": Shard(index=2, count=2, matrix="same"), "seed": 1}, "seed: 0 against 1"),
        ({"shard": Shard(index=2, count=3, matrix="same")}, "shard 2/2 is missing"),
        ({"shard": Shard(index=1, count=2, matrix="same")}, "shard 2/2 is missing"),
    ],
)
def test_shards_that_do_not_belong_together_are_refused(tmp_path, capsys, second, said):
    write_results(results_of(passing_cell(), shard=Shard(index=1, count=2, matrix="same")), tmp_path / "1.json")
    write_results(results_of(passing_cell(dtype="fp16"), **second), tmp_path / "2.json")
    assert main(["report", str(tmp_path / "1.json"), str(tmp_path / "2.json"), "--out", str(tmp_path)]) == 2
    assert said in capsys.readouterr().err
