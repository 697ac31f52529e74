# The image for `tpuexp submit vertex`. docs/cloud.md has the commands.
# tensorflow-tpu 2.19.1 has no build for a later Python.
FROM python:3.12-slim

# cpu, gpu, tpu (TensorFlow drives it) or jax (for the TPUs that only JAX drives)
ARG DEVICE=cpu

ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1
# Where the recipes install.
ENV TPUEXP_ENV=/opt/environment PATH=/opt/environment/bin:$PATH
# Vertex AI mounts the GPU's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# LightGBM needs OpenMP, which its wheel does not bring along.
RUN apt-get update && apt-get install -y --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/tpuexp
COPY pyproject.toml README.md ./
COPY conf conf
COPY recipes recipes
COPY registry registry
COPY tpuexp tpuexp

RUN case "$DEVICE" in \
      cpu) pip install '.[gcs]' ;; \
      gpu) pip install '.[gcs,gpu]' ;; \
      tpu) bash recipes/tpu-vm-tensorflow.sh ;; \
      jax) bash recipes/tpu-vm-jax.sh ;; \
      *) echo "DEVICE must be cpu, gpu, tpu or jax, not $DEVICE" >&2; exit 1 ;; \
    esac

WORKDIR /job
ENTRYPOINT ["tpuexp"]
