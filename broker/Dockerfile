# For a Jetson's GPU, BASE is an image with Python 3.10 or later and onnxruntime-gpu: see compose.gpu.yaml.
ARG BASE=python:3.12-slim
FROM ${BASE}
# Only these, so that no key in the clone gets into the image.
COPY pyproject.toml README.md /src/
COPY broker/edgenet-agent@.service /src/broker/
COPY edgenet /src/edgenet
COPY models /src/models
COPY topologies /src/topologies
# onnxruntime is named, because a container sees its Jetson's kernel, and edgenet would leave it out there.
# A GPU build in BASE stays apart from this one.
RUN python3 -m venv /opt/edgenet && /opt/edgenet/bin/pip install --no-cache-dir --prefer-binary "/src[video]" onnxruntime
ENV EDGENET_CREDENTIALS=/etc/edgenet/identity XDG_STATE_HOME=/state XDG_CACHE_HOME=/state/cache
ENV CUDA_CACHE_PATH=/state/cache/cuda EDGENET_OUTPUT_FOLDER=/state/edgenet
ENTRYPOINT ["/opt/edgenet/bin/edgenet"]
