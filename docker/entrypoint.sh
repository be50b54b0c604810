#!/usr/bin/env bash
set -eu

# NVIDIA's compatibility libraries let a data-centre GPU run the image's CUDA on an older driver. Even
# a driver for the same major version needs them, to compile the kernels that vLLM ships only as PTX.
# The libraries can break other cards, and do break a newer driver. They are chosen here because the
# loader reads LD_LIBRARY_PATH only when a program starts.
compat="${VLLM_CUDA_COMPATIBILITY_PATH:-/usr/local/cuda/compat}"
driver_file="${NVIDIA_DRIVER_VERSION_FILE:-/proc/driver/nvidia/version}"

needs_compat() {
    [ -r "$driver_file" ] || return 1
    library="$(basename "$(readlink -f "$compat/libcuda.so.1")")"
    driver="$(grep -m1 -oE '[0-9]{3,}\.[0-9]+' "$driver_file" | head -n1)"
    [ -n "$driver" ] || return 1
    library="${library#libcuda.so.}"
    [ "${driver%%.*}" -lt "${library%%.*}" ] || return 1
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
