"""The module that `init` writes: an op's signature and layouts, around a placeholder that passes."""

import contextlib
import inspect
import re
from pathlib import Path

import torch

from conformance.checking.remedies import Symptoms, in_fp32
from conformance.errors import UsageError
from conformance.loading import import_source, load_kernel, load_op
from conformance.repro.excerpt import NotLiftableError, OpExcerpt
from conformance.spec.cell import Source
from conformance.starter.interface import Interface
from conformance.templating import templates_of

_TEMPLATES = templates_of("conformance.starter")


class Wrapper:
    def __init__(self, op_name: str, source: Source) -> None:
        self.op, self._module, stock = load_op(source), import_source(source), None
        with contextlib.suppress(UsageError):  # its package may be absent
            stock = load_kernel(None, self.op) if self.op.stock else None
        self.interface, self.is_module = Interface(self.op, stock), self.op.call_function is None
        self.signature = self.interface.forward if self.is_module else self.interface.function
        self.name = stock.__name__ if stock and self.is_module else re.sub(r"\W|^(?=\d)", "_", op_name)
        self.imports: list[str] = []
        self.helpers: list[str] = []
        self.placeholder = self._through_stock() if stock and not self.op.shards else self._through_the_reference()

    @property
    def sums_over_calls(self) -> bool:
        """If so, autograd itself sums the gradients of half parameters in half, which no kernel can help."""
        return self.signature.most_calls > 1 and self._has("parameter")

    def code(self) -> str:
        lines = [inspect.getdoc(self._module) or self.name, ""]
        if self.is_module:
            lines.append(
                f"Built as {self.interface.constructor.in_brief()}. Keep the names of its parameters and buffers."
            )
        lines += [f"{name}: ({', '.join(dims)})" for name, dims in list(self.interface.layouts().items())[:8]]
        text = "\n".join(lines).replace("\\", "\\\\").replace('"', '\\"')
        symptoms = Symptoms(
            device=None,
            is_module=self.is_module,
            is_optimizer=self.op.is_optimizer,
            is_loss=self.op.dtypes.loss,
            has_buffers=self._has("buffer"),
        )
        imports, _, safely = in_fp32(symptoms).code.partition("\n\n\n")
        template = _TEMPLATES.get_template("wrapper.py.jinja")
        return template.render(wrapper=self, docstring=text, imports=imports, safely=safely)

    def _has(self, role: str) -> bool:
        return any(each.role == role for operands in self.interface.operands for each in operands.values())

    def _through_stock(self) -> list[str]:
        module, _, attribute = str(self.op.stock).rpartition(":")
        self.imports.append(f"from {module} import {attribute} as stock")
        call = f"return safely(stock, {self.signature.as_arguments()})"
        if self.is_module:
            self.imports.insert(0, "import copy")
            return ["plain = copy.copy(self)", "plain.__class__ = stock", call.replace("(stock", "(plain", 1)]
        if self.interface.stock is torch.nn.functional.scaled_dot_product_attention:  # its other back ends have faults
            return ["with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):", f"    {call}"]
        return [call]

    def _through_the_reference(self) -> list[str] | None:
        """None if the reference cannot be called with just what a kernel is given."""
        if self.is_module or self.op.recover:
            return None
        try:
            excerpt = OpExcerpt(self.op, Path(str(self._module.__file__)), {})
            reference = excerpt.field("reference")
        except NotLiftableError:
            return None
        calls, code = self.signature.calls, "\n".join(excerpt.definitions)
        settings = [
            f"{name}={self.signature.expression([call.settings[name] for call in calls]) or repr(value)}"
            for name, value in calls[0].settings.items()
            if re.search(rf"[.']{name}\b", code)
        ]
        operands = {
            name: self.signature.expression([call.tensors.get(name) for call in calls])
            for name in self.interface.layouts()
        }
        if None in operands.values():
            return None
        self.imports += ["import sys", "from types import SimpleNamespace", *excerpt.import_lines()]
        self.helpers += excerpt.definitions
        call = f"safely({reference}, profile, **{{name: t for name, t in operands.items() if t is not None}})"
        lines = [
            f"profile = SimpleNamespace({', '.join(settings)})",
            f"operands = dict({', '.join(f'{name}={text}' for name, text in operands.items())})",
        ]
        if not self.op.shards:
            return [*lines, f"return {call}"]
        self.helpers.append(_TEMPLATES.get_template("shards.py.jinja").render(shards=dict(self.op.shards)).strip())
        return [*lines, "operands = regrouped(operands, to_whole=True)", f"return regrouped({call}, to_whole=False)"]
