# The targets are cpu, cuda, efa and rocm. From the project's root:
#   docker build -f deploy/Dockerfile --target cuda -t muster:0.1.0-cuda .

# Any image with apt, and with Python 3.11 or later, its headers and pip on the PATH.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM $BASE_IMAGE AS wheel
WORKDIR /source
COPY pyproject.toml README.md ./
COPY client client
COPY service service
COPY workers workers
RUN pip wheel --no-deps --wheel-dir /wheel .

FROM $BASE_IMAGE AS base
# KubeRay's probes need wget, and Graphviz draws models. torch compiles some GPU kernels on first use, even in eager mode.
RUN apt-get update && apt-get install -y --no-install-recommends g++ graphviz tini wget && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 1000 muster && install -d -o muster -g muster /cache /var/lib/muster
COPY constraints.txt /etc/muster/constraints.txt
ENV HOME=/home/muster MUSTER_HOME=/var/lib/muster HF_HOME=/cache/huggingface TORCH_HOME=/cache/torch
ENV MUSTER_LOG_FORMAT=json PIP_NO_CACHE_DIR=1
WORKDIR /home/muster
EXPOSE 8000
ENTRYPOINT ["tini", "--"]
CMD ["muster", "serve", "--host", "0.0.0.0"]

FROM base AS rdma
# NCCL opens libibverbs and libmlx5 at run time for InfiniBand and RoCE, and falls back to TCP without them.
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers ibverbs-utils libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, which a change to Muster leaves in the cache.
# Muster's wheel is copied, since buildah's cache overlooks a change in a mounted stage and would keep the old code.

FROM rdma AS cuda
# PyPI's torch brings its CUDA libraries, and the node's container runtime brings the driver.
RUN pip install -c /etc/muster/constraints.txt torch torchvision
COPY --from=wheel /wheel /wheel
RUN pip install -c /etc/muster/constraints.txt "$(ls /wheel/*.whl)[server,detection,lm-eval,speech]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000

FROM cuda AS efa
# NCCL reaches EFA through the aws-ofi-nccl plugin. Debian has no package of it, and a libfabric that is too old for it.
ARG EFA_INSTALLER_VERSION=1.50.0
USER root
RUN cd /tmp && wget -q "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_INSTALLER_VERSION.tar.gz" \
    && tar -xzf aws-efa-installer-*.tar.gz && apt-get update \
    && (cd aws-efa-installer && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --skip-mpi --no-verify) \
    && rm -rf aws-efa-installer* /var/lib/apt/lists/*
ENV LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/efa/lib:$LD_LIBRARY_PATH NCCL_NET_PLUGIN=ofi
USER 1000:1000
# NCCL would fall back to TCP if the plugin did not load, so fail the build instead.
RUN python -c "import ctypes, torch; ctypes.CDLL('libnccl-net-ofi.so')"

FROM rdma AS rocm
# One for which PyTorch publishes the torch in constraints.txt. That index also has the ROCm packages that torch needs.
ARG ROCM_VERSION
RUN pip install --index-url "https://download.pytorch.org/whl/rocm${ROCM_VERSION:?give it with --build-arg}" \
    $(grep -E '^torch(vision)?==' /etc/muster/constraints.txt)
COPY --from=wheel /wheel /wheel
RUN pip install -c /etc/muster/constraints.txt "$(ls /wheel/*.whl)[server,detection,lm-eval,speech]"
USER 1000:1000

FROM base AS cpu
RUN pip install -c /etc/muster/constraints.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch torchvision
COPY --from=wheel /wheel /wheel
RUN pip install -c /etc/muster/constraints.txt "$(ls /wheel/*.whl)[server,detection,lm-eval,speech]"
USER 1000:1000
