#!/usr/bin/env bash
# All that needs a GPU, in an environment that has the project and pytest: scripts/on_a_gpu.sh OUT [STEP...]
# A step that fails does not stop the others. Each leaves its log in OUT, and a matrix also its packed results.
cd "$(dirname "$0")/.." || exit
out=${1:?name a folder for the results}
shift
mkdir -p "$out"

matrix() {
  python -m conformance run --matrix "reports/matrices/$1.yaml" --device cuda --require cuda --out "reports/latest/$2"
  found=$?
  python scripts/pack_results.py "reports/matrices/$1.yaml" "reports/latest/$2" "$out/$2.json.gz" && return $found
}
tests() { python -m pytest -q tests/on_a_device.py tests/test_accelerators.py tests/test_cuda_faults.py; }
zoo() { python -m tests.score --seeds 1 --fault-seeds 1 --stride 30 --device cuda; }
kernels() { python -m tests.gpu_kernels; } # it needs fla-core and liger-kernel
cost() { python -m benchmarks.oracle_cost --device cuda; }
stock() { matrix stock cuda; }
libraries() { matrix libraries cuda-libraries; }
bench() {
  kernels=torch,sdpa_math,sdpa_flash,sdpa_efficient,sdpa_cudnn
  python -m conformance bench --device cuda --require cuda --world-size 1 --kernel $kernels --out reports/latest/cuda-bench
  python scripts/pack_results.py matrix.yaml reports/latest/cuda-bench "$out/cuda-bench.json.gz"
}

status=0
for step in ${*:-tests kernels cost stock libraries bench zoo}; do
  "$step" >"$out/$step.log" 2>&1 || status=1
  echo "$step: $(tail -n 1 "$out/$step.log")"
done
exit $status
