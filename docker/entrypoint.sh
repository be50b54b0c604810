#!/usr/bin/env bash
set -eu

# NVIDIA's compatibility libraries let a data-centre GPU's driver run a newer major release of CUDA.
# They break any other card, and a newer driver. The loader reads its path only when a program starts.
compat="${VLLM_CUDA_COMPATIBILITY_PATH:-/usr/local/cuda/compat}"
driver_file="${NVIDIA_DRIVER_VERSION_FILE:-/proc/driver/nvidia/version}"

cuda_of_driver() {
    if [ "${1%%.*}" -ge 580 ]; then echo 13; elif [ "${1%%.*}" -ge 525 ]; then echo 12; else echo 11; fi
}

needs_compat() {
    [ -r "$driver_file" ] || return 1
    library="$(basename "$(readlink -f "$compat/libcuda.so.1")")"
    driver="$(grep -m1 -oE '[0-9]{3,}\.[0-9]+' "$driver_file" | head -n1)"
    [ -n "$driver" ] || return 1
    [ "$(cuda_of_driver "$driver")" -lt "$(cuda_of_driver "${library#libcuda.so.}")" ] || return 1
    cards="$(nvidia-smi --query-gpu=name --format=csv,noheader 2>/dev/null ||
        grep -hs '^Model:' "$(dirname "$driver_file")"/gpus/*/information || true)"
    ! grep -E 'GeForce|RTX|Quadro|TITAN' <<<"$cards" | grep -qv 'Server Edition'
}

if [ -e "$compat/libcuda.so.1" ]; then
    asked="${VLLM_ENABLE_CUDA_COMPATIBILITY:-}"
    case "${asked,,}" in
        0 | false | no | off) use=false ;;
        1 | true | yes | on) use=true ;;
        *) use=needs_compat ;;
    esac
    if "$use"; then
        echo "Using the CUDA compatibility libraries in $compat." >&2
        export LD_LIBRARY_PATH="$compat${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    fi
fi

# exec, so that signals reach the worker.
case "${1:-}" in
    python | python3 | llm-worker | bash | sh | /*) exec "$@" ;;
    *) exec llm-worker "$@" ;;
esac
