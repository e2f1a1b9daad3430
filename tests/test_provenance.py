"""A verdict is reused, or joined with another shard's, only while the code behind it is the same."""

import contextlib
import functools
import shutil

import pytest

from conformance.errors import UsageError
from conformance.matrix.load import load_matrix
from conformance.results.files import read_results
from conformance.results.merge import merge
from conformance.running.journal import Journal
from conformance.running.recorder import Recorder
from conformance.running.runner import Runner
from conformance.running.shards import take_shard

MATRIX = """
    {dtypes: [fp32, bf16], autocast: off, devices: cpu, world_sizes: 1, ops: mse_loss,
     kernels: {name: mine, op: mse_loss, target: "wrapper/kernels.py:loss"}}
"""
SOUND = """
import torch
def loss(input, target, reduction="mean"):
    return torch.nn.functional.mse_loss(input.float(), target.float(), reduction=reduction)
"""
BROKEN = SOUND.replace("return", "return 2 *")
OPTIONAL = f"{SOUND}\ntry:\n    from {{}} import loss\nexcept ImportError:\n    pass"


@pytest.fixture
def user(project):
    for name, text in {"v1/fast.py": SOUND, "v2/fast.py": BROKEN, "wrapper/package/__init__.py": ""}.items():
        project.write(name, text)
    project.write("matrix.yaml", MATRIX)
    return project


def first_result(plan):
    with contextlib.closing(Runner(plan)) as runner:
        return runner.run(plan.cells[0])


def link(name, target, project):
    (project.folder / name).unlink(missing_ok=True)
    (project.folder / name).symlink_to(project.folder / target)


def write(name, text, project):
    project.write(name, text)


def kernel(text):
    return functools.partial(write, "wrapper/kernels.py", text)


def appears(name):
    return functools.partial(write, name, BROKEN)


def versioned(name, tail=""):
    return [functools.partial(link, name, version + tail) for version in ("v1", "v2")]


BESIDE_ITS_REAL_PATH = """
import pathlib, sys
sys.path.append(str((pathlib.Path(__file__).parent / "current").resolve()))
from fast import loss
"""
CHANGES = {
    "the target's link": (versioned("wrapper/kernels.py", "/fast.py"), "the link "),
    "a package's link": ([kernel("from current.fast import loss"), *versioned("wrapper/current")], "fast.py"),
    "a link that the kernel resolves": ([kernel(BESIDE_ITS_REAL_PATH), *versioned("wrapper/current")], "the link "),
    "a module appears": ([kernel(OPTIONAL.format("fast")), appears("wrapper/fast.py")], "the module fast "),
    "a submodule appears": (
        [kernel(OPTIONAL.format("package.fast")), appears("wrapper/package/fast.py")],
        "the module package.fast ",
    ),
    "a module is shadowed": (
        [
            kernel("from fast import loss"),
            functools.partial(write, "wrapper/fast.py", SOUND),
            appears("wrapper/fast/__init__.py"),
        ],
        "the module fast ",
    ),
    "a package appears around it": ([kernel(SOUND), appears("wrapper/__init__.py")], "__init__.py"),
}


@pytest.mark.parametrize(("steps", "said"), CHANGES.values(), ids=CHANGES)
def test_a_pass_is_not_reused_once_other_code_would_be_imported(lab, user, steps, said):
    for step in steps[:-1]:
        step(user)
    plan = lab.plan(load_matrix(user.folder / "matrix.yaml"))
    (journal := Journal(plan, user.folder / "out")).start()
    journal.add(first_result(plan))
    user.write("wrapper/unrelated.py", "")
    reused, causes = Journal(plan, user.folder / "out").reusable()
    assert ([result.status for result in reused], causes) == (["pass"], [])
    steps[-1](user)
    reused, (cause,) = Journal(plan, user.folder / "out").reusable()
    assert (reused, said in cause) == ([], True), cause


def test_a_copy_of_the_project_does_not_reuse_the_originals_pass(lab, user, tmp_path_factory):
    kernel(SOUND)(user)
    plan = lab.plan(load_matrix(user.folder / "matrix.yaml"))
    (journal := Journal(plan, user.folder / "out")).start()
    journal.add(first_result(plan))
    copy = shutil.copytree(user.folder, tmp_path_factory.mktemp("copy") / "project")
    (copy / "wrapper/kernels.py").write_text(BROKEN)
    resumed = Journal(lab.plan(load_matrix(copy / "matrix.yaml")), copy / "out")
    assert resumed.reusable() == ([], ["the project's folder has changed"])


LAZY = "def loss(*args, **kwargs):\n    from fast import loss\n    return loss(*args, **kwargs)"
READS_A_FILE = f"import pathlib\n(pathlib.Path(__file__).parent / 'fast.py').read_text()\n{SOUND}"


@pytest.mark.parametrize("wrapper", [LAZY, OPTIONAL.format("fast"), READS_A_FILE], ids=["lazy", "optional", "data"])
def test_shards_join_only_if_they_loaded_the_same_code(lab, user, tmp_path_factory, wrapper):
    def shard(index, fast):
        copy = shutil.copytree(user.folder, tmp_path_factory.mktemp("machine") / "project")
        if fast:
            (copy / "wrapper/fast.py").write_text(fast)
        plan = take_shard(lab.plan(load_matrix(copy / "matrix.yaml")), index, 2)
        with Recorder(plan, copy / "out", [first_result(plan)]):
            pass
        assert str(copy) not in (copy / "out/results.json").read_text()
        return {f"part{index}": read_results(copy / "out")}

    kernel(wrapper)(user)
    first = shard(1, SOUND)
    assert [len(run.cells) for run in merge(first | shard(2, SOUND))] == [2]
    with pytest.raises(UsageError, match=r"fast(\.py)?, which the mse_loss kernel mine loads, differs"):
        merge(first | shard(2, None if "ImportError" in wrapper else f"{SOUND}# edited"))
