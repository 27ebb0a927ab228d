# From the repository's root, on any base with or without Dask, CUDA or RAPIDS:
#   docker build -f containers/Dockerfile --build-arg BASE_IMAGE=python:3.14-slim -t dask-agent .
ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

# Both apply to a base that has no Dask. EXTRAS=cuda adds dask-cuda. PACKAGES serve the dashboard,
# /metrics, arrays and dataframes; --build-arg PACKAGES= makes a slim image.
ARG EXTRAS=""
ARG PACKAGES="dask[complete] prometheus-client"
USER root
COPY pyproject.toml README.md entrypoint.sh containers/install.sh /opt/dask-agent/source/
COPY agent /opt/dask-agent/source/agent
RUN sh /opt/dask-agent/source/install.sh "$EXTRAS" "$PACKAGES"

# The shims take over Dask's commands even where the entrypoint is replaced. /tmp is the one folder
# that must be writable. USER names whatever user id a platform chooses.
ENV PATH=/opt/dask-agent/shims:/opt/dask-agent/main/bin:$PATH HOME=/tmp USER=dask
USER 10001:10001
HEALTHCHECK --interval=15s --timeout=5s --start-period=60s CMD ["dask-agent", "health"]
ENTRYPOINT ["/opt/dask-agent/source/entrypoint.sh"]
CMD []
