#!/usr/bin/env bash
set -eu

# NVIDIA's compatibility libraries let a driver run a newer CUDA than it came with, and break a
# driver that is newer than they are. The loader reads its path only when a program starts.
compat="${VLLM_CUDA_COMPATIBILITY_PATH:-/usr/local/cuda/compat}"
driver_file="${NVIDIA_DRIVER_VERSION_FILE:-/proc/driver/nvidia/version}"
if [ -e "$compat/libcuda.so.1" ] && [ -r "$driver_file" ] && [ "${VLLM_ENABLE_CUDA_COMPATIBILITY:-}" != 0 ]; then
    library="$(basename "$(readlink -f "$compat/libcuda.so.1")")"
    needed="${library#libcuda.so.}"
    driver="$(grep -m1 -oE '[0-9]{3,}\.[0-9]+' "$driver_file" | head -n1)"
    if [ -n "$driver" ] && [ "${driver%%.*}" -lt "${needed%%.*}" ]; then
        echo "Driver $driver is older than $needed; using the CUDA libraries in $compat." >&2
        export LD_LIBRARY_PATH="$compat${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
    fi
fi

# exec, so that signals reach the worker.
case "${1:-}" in
    python | python3 | llm-worker | bash | sh | /*) exec "$@" ;;
    *) exec llm-worker "$@" ;;
esac
