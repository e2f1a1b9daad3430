kernels: torch
devices: [cpu, cuda]
engines: [fsdp2, fp16_compress, bf16_compress, grad_scaler]
