# The server on NVIDIA's image, whose Python packages keep their versions.
#   docker build -f deploy/Dockerfile -t triton-vllm:0.1.0 .
ARG BASE=nvcr.io/nvidia/tritonserver:26.10-vllm-python-py3
FROM ${BASE}
USER root

# llm-server gets an environment of its own, free of the image's pip constraints.
RUN --mount=type=bind,target=/src \
    python3 -m venv --without-pip /opt/triton-vllm \
    && env -u PIP_CONSTRAINT \
       python3 -m pip --python /opt/triton-vllm/bin/python install --no-cache-dir /src

# The readers of audio and GGUF files, which the engine imports in the image's own Python.
RUN python3 -m pip install --no-cache-dir --break-system-packages \
    'av>=18.1.1,<20' soundfile==0.14.0 soxr==1.2.0 gguf==0.19.0

# Last on PATH, because Triton's stub must keep finding the image's Python.
ENV PATH=${PATH}:/opt/triton-vllm/bin

# Plain `tritonserver` gets our backend too, for repositories that say `backend: "vllm"`.
# Its stub sees these two packages, and none of the launcher's dependencies.
ENV TRITON_VLLM_BACKEND_PATH=/opt/triton-vllm/backend
RUN mkdir "$TRITON_VLLM_BACKEND_PATH" \
    && ln -s /opt/triton-vllm/lib/python3.*/site-packages/triton_vllm_protocol \
             /opt/triton-vllm/lib/python3.*/site-packages/triton_vllm_server \
             "$TRITON_VLLM_BACKEND_PATH" \
    && cp "$TRITON_VLLM_BACKEND_PATH/triton_vllm_server/model_template/1/model.py" \
          /opt/tritonserver/backends/vllm/model.py

# Fail the build, not the first start, if the backend cannot use this base's packages,
# or if llm-server would not use the base's own vLLM.
RUN PYTHONPATH="$TRITON_VLLM_BACKEND_PATH" python3 -m triton_vllm_server.engine.check \
    && test "$(llm-server --setup)" = "$(command -v python3)"

# User 1000 is the base image's triton-server. Weights and compiled kernels go under its HOME.
RUN install -d -o 1000 -g 1000 /cache
ENV HOME=/cache HF_HOME=/cache/huggingface
USER 1000:1000
WORKDIR /cache

EXPOSE 8000 8001 8002
CMD ["llm-server", "--host=0.0.0.0"]
