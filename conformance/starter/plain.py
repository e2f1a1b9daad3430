"""The module that `init` writes for a plain reference: its signature, around a placeholder that calls it."""

import os
import re
from pathlib import Path

from torch import nn

from conformance.checking.remedies import Symptoms, in_fp32
from conformance.deriving.example import signature_of
from conformance.deriving.kernelbench import is_problem
from conformance.loading import import_source
from conformance.oracle.problem import draw_operands
from conformance.spec.cell import Source
from conformance.spec.op import Op
from conformance.spec.profiles import Limits
from conformance.templating import templates_of


class PlainWrapper:
    sums_over_calls = False

    def __init__(self, op_name: str, source: Source, op: Op) -> None:
        self._op, self._module, self._reference = op, import_source(source), op.control()
        self._is_module = isinstance(self._reference, nn.Module)
        self.name = "ModelNew" if self._is_module else re.sub(r"\W|^(?=\d)", "_", op_name) + "_kernel"

    def code(self) -> str:
        op = self._op
        operands = draw_operands(op, Limits().fit(op, op.profiles[0]), seed=0)
        buffers = [name for name, each in operands.items() if each.role == "buffer"]
        takes_floats = any(
            each.role in ("input", "constant") and each.value.is_floating_point() for each in operands.values()
        )
        symptoms = Symptoms(device=None, is_module=self._is_module, is_loss=op.dtypes.loss, has_buffers=bool(buffers))
        # A cast would copy what is to be updated in place, and change what is drawn.
        casts = takes_floats and not op.random and set(op.writable(operands)) <= set(buffers)
        imports, _, safely = in_fp32(symptoms).code.partition("\n\n\n") if casts else ("import torch", "", "")
        given = signature_of(self._reference).values()
        is_simple = given and all(
            each.kind == each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in given
        )
        return (
            templates_of("conformance.starter")
            .get_template("plain.py.jinja")
            .render(
                name=self.name,
                path=repr(Path(os.path.relpath(str(self._module.__file__))).as_posix()),
                is_module=self._is_module,
                is_problem=is_problem(self._module),
                arguments=", ".join(each.name for each in given) if is_simple else "*args, **kwargs",
                imports=imports,
                safely=safely,
            )
        )
