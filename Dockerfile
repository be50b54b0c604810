# One image for RunPod, SageMaker and plain Docker.
# The Makefile, the workflows and the tests read the version of vLLM from the next line.
ARG VLLM_VERSION=0.36.0
ARG BASE_IMAGE=vllm/vllm-openai:v${VLLM_VERSION}
# The base also has an ARM build, which an ARM laptop would take, and which RunPod cannot run.
ARG PLATFORM=linux/amd64
# The tag is in the argument.
# hadolint ignore=DL3006,DL3029
FROM --platform=${PLATFORM} ${BASE_IMAGE}

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
# The base sets VLLM_ENABLE_CUDA_COMPATIBILITY=0. Left empty, the entry point decides by the driver.
ENV PYTHONUNBUFFERED=1 VLLM_ENABLE_CUDA_COMPATIBILITY=""
WORKDIR /app

COPY docker/kernels.sh ./
RUN bash kernels.sh

COPY docker/install.py pyproject.toml ./
RUN python3 install.py pyproject.toml

COPY README.md LICENSE handler.py docker/entrypoint.sh docker/finish.sh ./
COPY worker worker
RUN bash finish.sh

# With MODEL_NAME, the model goes into the image, which then starts without a network.
ARG MODEL_NAME
ARG MODEL_REVISION
# hadolint takes the next two names for secrets, because they contain TOKEN.
# hadolint ignore=DL3064
ARG TOKENIZER_NAME
# hadolint ignore=DL3064
ARG TOKENIZER_REVISION
ARG BASE_MODEL
ARG MERGE_ADAPTER
ARG LORA_MODULES
ARG TRUST_REMOTE_CODE
ARG DTYPE
ARG QUANTIZATION
ARG HF_ENDPOINT
RUN --mount=type=secret,id=HF_TOKEN \
    if [ -n "${MODEL_NAME}" ]; then \
        HF_TOKEN="$(cat /run/secrets/HF_TOKEN 2>/dev/null || true)" llm-worker prepare --bake; \
    fi

EXPOSE 8080
ENTRYPOINT ["/bin/bash", "/app/entrypoint.sh"]
CMD []
