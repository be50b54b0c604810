#!/usr/bin/env bash
# Download FlashInfer's precompiled kernels if the base image lacks them. vLLM's own image has them.
set -euo pipefail

installed() {
    python3 -c 'import importlib.metadata as m, sys; list(map(m.version, sys.argv[1:]))' "$@" 2>/dev/null
}

if installed flashinfer-python && ! installed flashinfer-cubin flashinfer-jit-cache; then
    VLLM_NO_USAGE_STATS=1 VLLM_TARGET_DEVICE=cpu vllm download-kernels
fi
