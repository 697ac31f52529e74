# The image for `tpuexp submit vertex`. docs/cloud.md has the commands.
# tensorflow-tpu 2.19.1 has no build for a later Python.
FROM python:3.12-slim

# cpu, gpu, tpu (TensorFlow drives it) or jax (for the TPUs that only JAX drives)
ARG DEVICE=cpu

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1
# Vertex AI mounts the GPU's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

WORKDIR /opt/tpuexp
COPY pyproject.toml README.md ./
COPY conf conf
COPY registry registry
COPY tpuexp tpuexp

RUN case "$DEVICE" in \
      cpu) pip install '.[gcs]' ;; \
      gpu) pip install '.[gcs,gpu]' ;; \
      tpu) pip install '.[gcs]' && pip uninstall -y tensorflow && pip install tensorflow-tpu==2.19.1 ;; \
      jax) pip install '.[gcs,jax]' 'jax[tpu]' ;; \
      *) echo "DEVICE must be cpu, gpu, tpu or jax, not $DEVICE" >&2; exit 1 ;; \
    esac

WORKDIR /job
ENTRYPOINT ["tpuexp"]
