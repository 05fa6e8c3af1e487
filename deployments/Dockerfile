# From the repository's root: docker build -f deployments/Dockerfile -t lesionflow:0.1.0 .
FROM python:3.11-slim-bookworm

ENV DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    NNCF_CI=1 \
    OPENVINO_TELEMETRY_OPTOUT=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=False

COPY . /src
RUN pip install --no-cache-dir "/src[s3,kubernetes]" \
    && useradd --create-home --uid 1000 lesionflow

USER 1000
WORKDIR /home/lesionflow
# No entry point: Dask's pods give their whole command as arguments.
CMD ["lesion", "--help"]
