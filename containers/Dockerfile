# From the repository's root, on any base with or without Dask, CUDA or RAPIDS:
#   docker build -f containers/Dockerfile --build-arg BASE_IMAGE=python:3.13-slim -t dask-agent .
ARG BASE_IMAGE=python:3.13-slim
FROM ${BASE_IMAGE}

# "cuda" adds dask-cuda to a base that has no Dask.
ARG EXTRAS=""
USER root
COPY pyproject.toml README.md entrypoint.sh containers/install.sh /opt/dask-agent/source/
COPY agent /opt/dask-agent/source/agent
RUN sh /opt/dask-agent/source/install.sh "$EXTRAS"

# /tmp is the one folder that must be writable.
ENV PATH=/opt/dask-agent/main/bin:$PATH HOME=/tmp
USER 10001:10001
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["dask-agent", "health"]
ENTRYPOINT ["/opt/dask-agent/source/entrypoint.sh"]
CMD []
