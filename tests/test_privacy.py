import sys

import pytest

from conformance.results import privacy

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("text", "published"),
    [
        ("/srv/my project/kernels/a.py:3 in f", "kernels/a.py:3 in f"),
        ('File "/env/site-packages/torch/nn/x.py"', 'File "torch/nn/x.py"'),
        ("cannot open /home/ada/.cache/k.so", "cannot open …/k.so"),
        ("LD_PATH=/opt/ada/lib:/opt/b/c file:///home/ada/x", "LD_PATH=…/lib:…/c file://…/x"),
        ("cc -I/home/bo/inc -L/home/bo/lib", "cc -I…/inc -L…/lib"),
        ("sys.path.insert(0, '/srv/my project')", "sys.path.insert(0, '.')"),
        ("ada@node-7 refused; adam did not", "<user>@<host> refused; adam did not"),
        *((text, text) for text in ("https://pytorch.org/docs/a/b", "a / b, 1/2/3, </b>", 'f"file://{folder}/store"')),
    ],
)
def test_only_this_machines_names_go(monkeypatch, text, published):
    monkeypatch.setattr(privacy, "_own_names", lambda: {"node-7": "<host>", "ada": "<user>"})
    monkeypatch.setattr(sys, "path", ["/env/site-packages"])
    assert privacy.anonymous(text, ["/srv/my project"]) == published
