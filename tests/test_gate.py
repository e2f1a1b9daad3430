import xml.etree.ElementTree as ElementTree

import pytest
from markdown_it import MarkdownIt

from conformance.cases import layer_norm
from conformance.cli.main import main
from conformance.gate.compare import compare
from conformance.results.failure import Failure, Skip
from conformance.results.files import read_results, write_results
from conformance.results.model import CheckResult, NotFinite, Shard

from .samples import HOSTILE, failing_cell, idle_cell, passing_cell, raising_cell, results_of, reworded
from .support import ROOT

pytestmark = pytest.mark.quick
STEADY = passing_cell(kernel="steady")
KNOWN = {"known": [{"reason": "Why."}]}


def also_failing(cell, check, profile="tall", message="it is wrong", **fields):
    failure = Failure(message=message, profile=profile, **fields)
    cell = cell.model_copy(deep=True, update={"status": "fail"})
    cell.checks.setdefault(check, CheckResult(status="fail")).failures.append(failure)
    return cell


def with_error(cell, whole):
    cell.checks["backward"].measurements[0].whole = cell.checks["backward"].measurements[0].part = whole
    return cell


def with_nan(elements, rest):
    cell = with_error(failing_cell(), None)
    cell.checks["backward"].measurements[0].not_finite = NotFinite(elements=elements, rest=rest)
    return cell


def returning(cell, dtype):
    cell.profiles["tall"].dtypes.outputs["output"] = dtype
    return cell


def stopped(status, message, profile="tall", signal=None):
    kind = "crash" if status == "crash" else "hang"
    failure = Failure(kind=kind, remark=message, signal=signal, profile=profile, fatal=True)
    runs = CheckResult(status="fail", failures=[failure])
    return failing_cell(status=status, checks={"runs": runs})


def verdict(base, new):
    comparison = compare(base, new)
    return [change.kind for change in comparison.changes], comparison.passes


def kinds(old, new, **fields):
    base, changed = results_of(STEADY, *filter(None, [old])), results_of(STEADY, *filter(None, [new]), **fields)
    outcome = verdict(base, changed)
    assert verdict(reworded(base), reworded(changed)) == outcome
    return outcome


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        (passing_cell(), failing_cell(), "regressed"),
        (passing_cell(), failing_cell(**KNOWN), "regressed"),
        (passing_cell(), stopped("crash", "killed", signal="SIGSEGV"), "regressed"),
        (passing_cell(), idle_cell("unsupported"), "regressed"),
        (passing_cell(), idle_cell(), "regressed"),
        (None, failing_cell(), "new_failure"),
        (idle_cell(), failing_cell(), "new_failure"),
        (idle_cell("unsupported"), stopped("timeout", "still running"), "new_failure"),
        (failing_cell(), also_failing(failing_cell(), "strided"), "fails_differently"),
        (failing_cell(), also_failing(failing_cell(), "backward", tensor="weight"), "fails_differently"),
        (failing_cell(), also_failing(failing_cell(), "backward", "odd", tensor="bias"), "fails_differently"),
        (failing_cell(), stopped("crash", "killed", signal="SIGABRT"), "fails_differently"),
        (
            stopped("crash", "killed", signal="SIGSEGV"),
            stopped("crash", "killed", signal="SIGABRT"),
            "fails_differently",
        ),
        (raising_cell("no such kernel"), raising_cell("out of bounds"), "fails_differently"),
        (raising_cell("it failed:\ntoo narrow"), raising_cell("it failed:\nillegal access"), "fails_differently"),
        (
            also_failing(failing_cell(), "own"),
            also_failing(also_failing(failing_cell(), "own"), "own"),
            "fails_differently",
        ),
        (passing_cell(), returning(passing_cell(), "bf16"), "dtype_changed"),
        (with_nan(1, rest=0.6), with_nan(1, rest=900), "error_grew"),
        (with_nan(1, rest=0.6), with_nan(96, rest=0), "error_grew"),
        (passing_cell(), passing_cell({"typical": 0.6, "odd": 3.0, "wide": 0.6, "tall": 0.6}), "error_grew"),
        (passing_cell(), passing_cell({"typical": 1.3, "odd": 1.3, "wide": 1.3, "tall": 0.6}), "error_grew"),
        (failing_cell(**KNOWN), with_error(failing_cell(**KNOWN), 4000), "error_grew"),
        (failing_cell(), with_error(failing_cell(), None), "error_grew"),
        (passing_cell(), None, "coverage_lost"),
        (failing_cell(), idle_cell(), "coverage_lost"),
        (failing_cell(), idle_cell("unsupported"), "coverage_lost"),
        (failing_cell(), passing_cell(skips=[Skip(kind="check", name="backward")]), "coverage_lost"),
        (passing_cell(), passing_cell({"typical": 0.6}), "coverage_lost"),
        (
            passing_cell(),
            passing_cell(skips=[Skip(kind="setting", name="width", wanted="1031", used="1024")]),
            "coverage_lost",
        ),
        (idle_cell("error"), idle_cell("error"), "not_judged"),
    ],
)
def test_a_regression_is_named(old, new, kind):
    assert kinds(old, new) == ([kind], False)


@pytest.mark.parametrize(
    ("old", "new", "listed"),
    [
        (failing_cell(), passing_cell(), ["fixed"]),
        (None, passing_cell(), ["added"]),
        (idle_cell(), passing_cell(), ["added"]),
        (idle_cell(), None, []),
        (idle_cell(), idle_cell("unsupported"), []),
        (failing_cell(), with_error(failing_cell(), 600), []),
        (passing_cell({"typical": 0.01}), passing_cell({"typical": 0.3}), []),
        (passing_cell({"typical": 0.03}, elements=1), passing_cell({"typical": 2.7}, elements=1), []),
        (raising_cell("at 0x7f3a in /tmp/ab/cd"), raising_cell("at 0x55e1 in /tmp/ef/gh"), []),
        (stopped("timeout", "rank 0 hung", "odd"), stopped("timeout", "rank 1 hung", "tall"), []),
    ],
)
def test_fixes_and_noise_pass(old, new, listed):
    assert kinds(old, new) == (listed, True)


def test_correcting_a_wrong_dtype_is_a_fix():
    new = passing_cell()
    new.checks["dtype"] = CheckResult(status="pass")
    assert kinds(also_failing(returning(passing_cell(), "fp16"), "dtype"), new) == (["fixed"], True)


def test_real_results_pass_against_themselves():
    results = read_results(ROOT / "tests/fixtures/results-format-1.json")
    assert compare(results, results).changes == []


@pytest.mark.parametrize(
    ("base", "new"), [("torch-2.9.1", "torch-2.16.0"), ("libraries", "cuda-libraries"), ("bench", "bench")]
)
@pytest.mark.thorough
def test_rewording_every_message_of_real_runs_changes_no_verdict(base, new):
    runs = [read_results(ROOT / f"reports/results/{name}.json.gz") for name in (base, new)]
    assert verdict(*map(reworded, runs)) == verdict(*runs)


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (also_failing(passing_cell(), "a_new_check"), (["not_compared"], True)),
        (also_failing(passing_cell(), "forward", "a_new_profile"), (["not_compared"], True)),
        (passing_cell({"typical": 0.6}), ([], True)),
        (also_failing(passing_cell(), "forward"), (["regressed"], False)),
        (passing_cell(skips=[Skip(kind="profile", name="tall")]), (["coverage_lost"], False)),
    ],
)
def test_across_versions_only_what_both_have_is_compared(new, expected):
    assert kinds(passing_cell(), new, suite_version="0.2.0") == expected


def test_across_versions_narrowing_counts_on_the_profiles_that_base_ran(lab, project):
    def cell(**supports):
        kept = {"skip_profiles": [each.name for each in layer_norm.OP.profiles if each.name not in profiles]}
        return lab.cell("layer_norm", project.norm(""), kept | supports)

    def across_versions(old, new):
        comparison = compare(results_of(old), results_of(new, suite_version="0.2.0"))
        return [(change.kind, change.detail) for change in comparison.changes]

    (asking,) = [each.name for each in layer_norm.OP.profiles if each.settings.get("bias") is False]
    profiles = ["typical", asking]
    whole, narrowed = cell(), cell(options={"bias": True})
    lost = [("coverage_lost", "it no longer runs bias=False")]
    assert across_versions(whole, narrowed) == lost
    del whole.profiles[asking]
    assert across_versions(whole, narrowed) == []
    narrowed.profiles[asking].given_up = {}  # as in a file that does not say which profile asked
    assert across_versions(whole, narrowed) == lost


@pytest.mark.parametrize(("used", "expected"), [(8192, ([], True)), (4096, (["coverage_lost"], False))])
def test_across_versions_a_profile_that_grew_is_no_narrowing(used, expected):
    new = passing_cell(skips=[Skip(kind="setting", name="rows", wanted="9000", used=str(used))])
    new.profiles["tall"].sizes, new.profiles["tall"].given_up = {"rows": used}, {"rows": "9000"}
    assert kinds(passing_cell(), new, suite_version="0.2.0") == expected


TRAITS = [
    ("repeatable", True, "not_repeatable"),
    ("batch_invariant", True, "not_batch_invariant"),
    ("only_stock", False, "only_stock"),
]


@pytest.mark.parametrize("cell", [passing_cell, failing_cell])
@pytest.mark.parametrize(("trait", "desirable", "kind"), TRAITS)
def test_a_trait_is_compared_where_both_sides_observed_it(cell, trait, desirable, kind):
    good, bad = cell(observed={trait: desirable}), cell(observed={trait: not desirable})
    assert kinds(good, bad) == kinds(good, bad, suite_version="0.2.0") == ([kind], False)
    assert kinds(bad, good) == (["trait_gained"], True)
    assert kinds(bad, bad) == kinds(cell(), bad) == kinds(good, cell()) == ([], True)


@pytest.mark.parametrize(("trait", "desirable", "kind"), TRAITS)
def test_the_loss_of_a_trait_can_be_allowed(gate, project, trait, desirable, kind):
    project.write("allow.yaml", f"- {{op: layer_norm, change: {kind}, reason: Meant.}}")
    runs = [results_of(passing_cell(observed={trait: each})) for each in (desirable, not desirable)]
    assert [gate(*runs, *flags)[0] for flags in ([], ["--allow=allow.yaml"])] == [1, 0]


@pytest.fixture
def gate(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "step.md")

    def run(base, new, *flags):
        write_results(base, tmp_path / "base.json")
        write_results(new, tmp_path / "new.json")
        return main(["gate", "base.json", "new.json", *flags]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("new", "flags", "status", "said"),
    [
        (results_of(STEADY, torch="2.11.0"), [], 0, "torch: 2.10.0a0+git123 against 2.11.0"),
        (results_of(STEADY, seed=1), [], 2, "same --seed"),
        (results_of(STEADY, complete=False), [], 1, "NEW is incomplete"),
        (results_of(STEADY), ["--junitxml=."], 2, "cannot write"),
        (results_of(STEADY), ["--markdown=new.json"], 2, "one of the gate's inputs"),
        (results_of(), [], 1, "Nothing was tested"),
        (results_of(STEADY, idle_cell(device="cuda")), ["--require=cuda"], 1, "no cuda cell ran"),
    ],
)
def test_the_run_as_a_whole(gate, new, flags, status, said):
    got, output = gate(results_of(STEADY), new, *flags)
    assert (got, said in output) == (status, True)


@pytest.mark.parametrize(
    ("entry", "status", "said"),
    [
        ("{op: layer_norm, dtype: bfloat16, change: dtype_changed, reason: Meant.}", 0, "[Meant.]"),
        ("layer_norm-mine-*", 0, "Allowed"),
        ("{op: layer_norm, change: error_grew}", 1, "allow.yaml:1 approves nothing"),
        ("{dtype: fp16}", 1, "approves nothing"),
        ("{reason: Anything.}", 2, "names no cell"),
        ("{op: layer_norm, change: dtype}", 2, "dtype_changed"),
    ],
)
def test_an_allow_file_approves_only_what_it_names(gate, project, entry, status, said):
    project.write("allow.yaml", f"- {entry}")
    got, output = gate(results_of(passing_cell()), results_of(returning(passing_cell(), "bf16")), "--allow=allow.yaml")
    assert (got, said in output) == (status, True)


def test_the_entry_that_the_gate_suggests_approves_all_that_changed_in_its_cell(gate, project):
    runs = results_of(passing_cell()), results_of(returning(failing_cell(), "bf16"))
    (entry,) = (line for line in gate(*runs)[1].splitlines() if line.lstrip().startswith("- {cell"))
    project.write("allow.yaml", entry)
    assert ("regressed, " in entry, gate(*runs, "--allow=allow.yaml")[0]) == (True, 0)


def test_an_approval_of_an_earlier_change_is_spent(gate, project):
    project.write("spent.yaml", "- {op: layer_norm}")
    project.write("allow.yaml", "- {op: layer_norm}\n- {op: lstm}")
    runs = results_of(passing_cell()), results_of(failing_cell())
    assert [gate(*runs, "--allow=allow.yaml", *flags)[0] for flags in ([], ["--spent=spent.yaml"])] == [0, 1]


def test_one_shard_is_no_base_for_the_whole(gate):
    part = results_of(STEADY, shard=Shard(index=1, count=2, matrix=""))
    assert [gate(part, new)[0] for new in (part, results_of(STEADY))] == [0, 2]


def test_the_summaries_name_the_cell_and_keep_text_as_text(gate, project):
    project.write("step.md", "An earlier step's.")
    broken = raising_cell(f"{HOSTILE}\x00\n# no heading", kernel=HOSTILE)
    base, new = results_of(STEADY, passing_cell(kernel=HOSTILE)), results_of(STEADY, broken)
    status, output = gate(base, new, "--junitxml=out/gate.xml", "--markdown=out/gate.md")
    assert (status, broken.id in output) == (1, True)
    markdown = (project.folder / "out/gate.md").read_text()
    assert (project.folder / "step.md").read_text() == f"An earlier step's.\n{markdown}"
    inline = [token for token in MarkdownIt().enable("table").parse(markdown) if token.type == "inline"][-2:]
    assert {child.type for token in inline for child in token.children} == {"text"}
    assert inline[0].children[0].content == broken.id
    suite = ElementTree.parse(project.folder / "out/gate.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    assert suite.find("testcase[failure]").get("name") == broken.id
