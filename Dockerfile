# A node, with the Python package. docs/operations/installing.md says how to run it.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
WORKDIR /source
COPY scripts/install-system-packages scripts/
RUN scripts/install-system-packages
COPY . .
RUN CMAKE_ARGS=-DCMAKE_UNITY_BUILD=ON pip wheel --no-deps --wheel-dir /wheels .

FROM ${BASE}
# The Helm chart runs its etcd from this image too.
RUN apt-get update && \
  DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends etcd-server etcd-client && \
  rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-cache-dir --no-index /wheels/*.whl
RUN useradd --user-group --uid 7420 tiffin && \
  install -d -o tiffin -g tiffin /run/tiffin /var/lib/tiffin /var/lib/tiffin/disk
USER 7420:7420
ENV TIFFIN_SOCKET=/run/tiffin/tiffin.sock XDG_STATE_HOME=/var/lib
HEALTHCHECK --start-period=60s CMD ["tiffin", "stats"]
ENTRYPOINT ["tiffin"]
CMD ["serve"]
