FROM python:3.12-slim
# Only these, so that no key in the clone gets into the image.
COPY pyproject.toml README.md /src/
COPY edgenet /src/edgenet
COPY models /src/models
COPY topologies /src/topologies
RUN pip install --no-cache-dir "/src[video]"
ENV EDGENET_CREDENTIALS=/etc/edgenet/identity XDG_STATE_HOME=/state XDG_CACHE_HOME=/state/cache
ENTRYPOINT ["edgenet"]
