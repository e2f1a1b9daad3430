from transformers import AutoModelForCausalLM, AutoTokenizer

import conformance

model = AutoModelForCausalLM.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
batch = AutoTokenizer.from_pretrained(name)(
    "The ferry left the harbour before the fog had lifted.", return_tensors="pt"
)
print(conformance.audit(model, (), {**batch, "labels": batch.input_ids}, recipe="as-is"))
