"""What a diagnosis groups, joins and suggests."""

from conformance.cases import layer_norm
from conformance.report.diagnosis import diagnose, group_alike


def only(*names):
    return {"skip_profiles": [each.name for each in layer_norm.OP.profiles if each.name not in ("typical", *names)]}


def test_likewise_hides_no_profile_that_only_the_other_cell_fails(lab, project):
    target = project.norm("y = y + (len(x) == 13) + (len(x) == 256 and x.dtype == torch.bfloat16)")
    narrower, wider = (lab.cell("layer_norm", target, only("odd", "narrow"), dtype=each) for each in ("fp32", "bf16"))
    assert group_alike([narrower, wider]) == [[narrower], [wider]]
    assert group_alike([wider, narrower]) == [[wider, narrower]]


def test_a_finite_error_is_not_joined_to_nan(lab, project):
    target = project.norm("y = y + {13: 1, 256: float('nan')}.get(len(x), 0)")
    lines = diagnose(lab.cell("layer_norm", target, only("odd", "narrow")), None).splitlines()
    (not_finite,) = (line for line in lines if "output is not finite" in line)
    assert '"odd"' not in not_finite
    assert any("the rounding floor" in line and '"odd"' in line for line in lines)


def test_a_cause_in_backward_is_offered_only_where_forward_is_right(lab, project):
    def causes(body):
        cell = lab.cell("layer_norm", project.norm(f"if len(x) == 8192:\n    {body}"), only("tall"))
        return {failure.likely for _, failure in cell.failures()}

    assert causes("y = 2 * y") == {None}
    assert "parameter gradients summed in half precision" in causes("y = 2 * y - y.detach()")


def test_the_plainest_profile_explains_what_is_wholly_wrong(lab, project):
    target = project.norm("y = y + {13: 1, 8192: 9}.get(len(x), 0)")
    told = diagnose(lab.cell("layer_norm", target, only("odd", "tall", "cancel_rows")), None)
    assert 'on "odd" (13×1031); also on "tall"' in told
    assert ("a ragged last block" in told, "partial sums" in told) == (True, False)
