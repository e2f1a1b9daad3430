"""A new built-in op or keyword takes nothing from those who were there first."""

import torch.nn.functional as F

from conformance.matrix.load import load_matrix

from .support import messages, op_named

OWN_EMBEDDING = """
    import torch
    from conformance import Op, Profile

    def stock(x):
        return x + 1

    OP = Op(
        inputs=lambda p: {"weight": torch.randn(p.rows)},
        reference=lambda p, weight: 2 * weight,
        call_function=lambda kernel, p, weight: kernel(weight),
        sizes={"rows": 8},
        size_ranges={},
        profiles=[Profile("repeated")],
        stock="embedding:stock",
    )
"""


def test_an_op_file_with_a_built_in_name_gets_none_of_its_kernels_or_known_issues(lab, project):
    project.write("embedding.py", OWN_EMBEDDING)
    matrix = load_matrix(project.write("matrix.yaml", "ops: [embedding.py, conv1d]"))
    assert not [issue for issue in matrix.known_issues if "embedding" in issue.entry.op]
    assert [issue for issue in matrix.known_issues if "conv1d" in issue.entry.op]
    (cell,) = lab.run(matrix, op="embedding", dtype="bf16", autocast="off", world_size=1)
    assert (cell.kernel, list(cell.profiles), cell.unexpected) == ("torch", ["repeated"], True)


def without_gqa(query, key, value, attn_mask=None, is_causal=False, scale=None):
    return F.scaled_dot_product_attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale)


def test_attention_need_not_take_enable_gqa(lab):
    grouped = {each.name for each in op_named("attention").profiles if each.settings.get("enable_gqa")}
    others = [each.name for each in op_named("attention").profiles[1:] if each.name not in grouped]
    cell = lab.cell("attention", f"{__name__}:without_gqa", {"skip_profiles": others}, world_size=2)
    assert cell.status == "pass", messages(cell)
    assert {skip.name for skip in cell.skips if skip.refusal} == grouped != set()
