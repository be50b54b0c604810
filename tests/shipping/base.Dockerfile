# Stands in for vllm/vllm-openai: vLLM's official wheel, and a python3 but no python.
ARG ROOT=debian:bookworm-slim
FROM ${ROOT}
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3 python3-dev python3-pip g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*
ARG VLLM_VERSION
RUN pip install --no-cache-dir --break-system-packages uv \
    && UV_HTTP_TIMEOUT=300 uv pip install --quiet --system --break-system-packages --no-cache \
        "vllm==${VLLM_VERSION}"
# vLLM's image has FlashInfer's precompiled kernels, which are not on PyPI. Only a GPU loads them, so
# here the two packages are registered as installed, and have no files.
RUN version="$(pip show flashinfer-python | sed -n 's/^Version: //p')" \
    && site="$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \
    && for name in flashinfer_cubin flashinfer_jit_cache; do \
        mkdir "$site/$name-$version.dist-info" \
        && printf 'Metadata-Version: 2.1\nName: %s\nVersion: %s\n' "$name" "$version" \
            >"$site/$name-$version.dist-info/METADATA"; \
    done
