# From the repository's root: docker build -f deployments/Dockerfile -t lesionflow:0.2.0 .
# The full image has a C++ compiler, which openTSNE needs on ARM, where it has no wheel.
FROM python:3.11-bookworm AS build
COPY . /src
RUN python -m venv /opt/lesionflow \
    && /opt/lesionflow/bin/pip install --no-cache-dir "/src[s3,kubernetes]"

FROM python:3.11-slim-bookworm

ENV PATH=/opt/lesionflow/bin:$PATH \
    DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    NNCF_CI=1 \
    OPENVINO_TELEMETRY_OPTOUT=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE=False

# That build of openTSNE links to OpenMP's library, and to FFTW's if it finds it.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libgomp1 libfftw3-double3 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 lesionflow
COPY --from=build /opt/lesionflow /opt/lesionflow

USER 1000
WORKDIR /home/lesionflow
# No entry point: Dask's pods give their whole command as arguments.
CMD ["lesion", "--help"]
