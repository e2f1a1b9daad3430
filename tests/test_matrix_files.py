"""Reading matrix.yaml and expanding it."""

import pytest

from conformance import cases
from conformance.errors import UsageError
from conformance.matrix.load import load_matrix

from .support import ROOT

pytestmark = pytest.mark.quick
KERNEL = "kernels:\n  - name: mine\n    op: layer_norm\n    target: kernels.py:norm\n"


def test_the_default_matrix_crosses_every_axis(lab):
    plan = lab.plan(load_matrix(ROOT / "matrix.yaml"), kernel="torch")
    per_op = {op: [cell for cell in plan.cells if cell.op == op] for op in cases.op_names()}
    assert len(per_op["layer_norm"]) == 5 * 3 * 3 * 2
    assert {cell.dtype for cell in per_op["dropout"]} == {"fp32", "fp16", "bf16"}
    assert all(per_op.values())
    assert len({cell.id for cell in plan.cells}) == len(plan.cells)
    assert "layer_norm-torch-bf16+fp32-bf16-cpu-2" in {cell.id for cell in plan.cells}


def test_an_empty_file_is_the_default_matrix(project):
    assert (
        load_matrix(project.write("m.yaml", "")).file.model_dump()
        == load_matrix(ROOT / "matrix.yaml").file.model_dump()
    )


@pytest.mark.parametrize(
    "content",
    [
        b"dtypes: [fp16, bf16+fp32]\nautocast: [off]\nworld_sizes: [2]\n",
        b"\xef\xbb\xbfdtypes: [FP16, BF16+FP32]\r\nautocast: 'off'\r\nworld_sizes: '2'\r\n",
        b"dtypes: [half, torch.bfloat16 + float32, fp16+fp16]\nautocast: none\nworld_sizes: 2\n",
        "dtypes: [float16, bf16+fp32]\nautocast: [false]\nworld_sizes: [2, 2]\n".encode("utf-16"),
    ],
)
def test_spellings_give_the_same_axes(tmp_path, content):
    (tmp_path / "m.yaml").write_bytes(content)
    file = load_matrix(tmp_path / "m.yaml").file
    assert (file.dtypes, file.autocast, file.world_sizes) == (["fp16", "bf16+fp32"], ["off"], [2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ops:\n  - lstm\n  - layernorm", "m.yaml:3: ops[1]: unknown op 'layernorm'; did you mean 'layer_norm'?"),
        ("\ndtypes: [fp32, bf61]", "m.yaml:2: dtypes[1]: unknown dtype 'bf61'; did you mean 'bf16'?"),
        ("dtype: [fp32]", "m.yaml:1: dtype: unknown key 'dtype'; did you mean 'dtypes'?"),
        ("autocast: [fp32]", "unknown autocast mode 'fp32'"),
        ("devices: [cdua]", "did you mean 'cuda'?"),
        ("world_sizes: [0]", "world size 0 is not a whole number"),
        ("world_sizes: [true]", "world size True is not a whole number"),
        ("dtypes: []", "m.yaml:1: dtypes: this list is empty"),
        ("ops: [lstm\ndtypes: [fp32]", "m.yaml:2:7: broken YAML"),
        ("ops: lstm\nops: dropout", "m.yaml:2: duplicate key 'ops', first on line 1"),
        ("- lstm", "expected a mapping"),
        ("ops: &a [*a]", "does an alias contain itself?"),
        ("kernels: [torhc]", "did you mean 'torch'?"),
        ("kernels:\n  - {name: mine, op: lstm}", "m.yaml:2: kernels[0]: the key 'target' is missing"),
        ("kernels: [{name: torch, op: lstm, target: a:b}]", "give your kernel another"),
        (KERNEL + "    suports: {}", "m.yaml:5: kernels[0].suports: unknown key 'suports'; did you mean 'supports'?"),
        (KERNEL + "ops: [lstm]", "'layer_norm' is not in 'ops'"),
        (KERNEL.replace("kernels.py", "kernel.py"), "did you mean 'kernels.py'?"),
        (KERNEL.replace(":norm", ""), "as file.py:name or package.module:name"),
        (KERNEL + "  - {name: mine, op: layer_norm, target: a:b}", "already has a kernel named 'mine'"),
        ("exclude: [{op: lsmt}]", "did you mean 'lstm'?"),
        ("exclude: [{}]", "would exclude every cell"),
        ("known_issues: absent.yaml", "m.yaml:1: known_issues: there is no file"),
    ],
)
def test_bad_files_name_the_place_and_the_fix(project, text, expected):
    project.norm("")
    with pytest.raises(UsageError) as raised:
        load_matrix(project.write("m.yaml", text))
    assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("text", "filters", "expected"),
    [
        ("ops: [lstm]", {"op": "dropout"}, "--op dropout selects no cell"),
        ("", {"op": "dropuot"}, "--op: unknown op 'dropuot'; did you mean 'dropout'?"),
        ("", {"kernel": "troch"}, "did you mean 'torch'?"),
        ("", {"dtype": "fp61"}, "--dtype: unknown dtype 'fp61'"),
        ("dtypes: fp32", {"dtype": "bf16"}, "has only fp32"),
        ("", {"op": "dropout", "dtype": "bf16+fp32"}, "it has no A+B cells"),
        ("exclude: [{op: lstm}]", {"op": "lstm"}, "removes every one"),
        (KERNEL, {"op": "lstm"}, "it has mine for layer_norm"),
        (
            KERNEL + "    supports: {skip_profiles: [tal]}",
            {},
            "m.yaml:5: kernels[0].supports: unknown layer_norm profile",
        ),
        (KERNEL + "    supports: {sizes: {widht: 8}}", {}, "did you mean 'width'?"),
        (
            KERNEL.replace(":norm", ":nrom"),
            {},
            "m.yaml:4: kernels[0].target: kernels.py has no 'nrom'; did you mean 'norm'?",
        ),
        (KERNEL.replace(":norm", ":torch"), {}, "is not callable"),
        (KERNEL.replace("kernels.py", "absent.module"), {}, "No module named 'absent'"),
    ],
)
def test_bad_selections_and_targets_are_refused_before_anything_runs(lab, project, text, filters, expected):
    project.norm("")
    with pytest.raises(UsageError) as raised:
        lab.plan(load_matrix(project.write("m.yaml", text)), **filters)
    assert expected in str(raised.value)


@pytest.mark.parametrize(
    ("preamble", "expected"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("sys.exit(3)", "SystemExit"),
        ("os.abort()", "SIGABRT"),
    ],
)
def test_a_target_that_breaks_while_importing_is_bad_input(lab, project, preamble, expected):
    with pytest.raises(UsageError, match=expected):
        lab.cell("layer_norm", project.norm("", preamble))


def test_filters_set_the_axes_that_a_file_leaves_out(lab, project):
    matrix = load_matrix(project.write("m.yaml", "ops: [lstm]\nexclude: [{autocast: [fp16, bf16]}]"))
    plan = lab.plan(matrix, kernel="torch", dtype="fp32+bf16", device="cpu", world_size="1,5")
    assert [cell.id for cell in plan.cells] == ["lstm-torch-fp32+bf16-off-cpu-1", "lstm-torch-fp32+bf16-off-cpu-5"]
