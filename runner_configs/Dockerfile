# The workers' image. Build it from the repository's root:
#   docker build -f runner_configs/Dockerfile -t IMAGE .
# Python and Beam must be the launcher's: the same Python minor version, and Beam as in constraints.txt.
ARG PYTHON=3.11
ARG BEAM=2.78.0
FROM apache/beam_python${PYTHON}_sdk:${BEAM} AS beam

FROM python:${PYTHON}-slim
COPY --from=beam /opt/apache/beam /opt/apache/beam
COPY . /src
# Add `--build-arg EXTRAS=[hub]` for hf:// teachers. Install your plug-ins in an image based on this one.
ARG EXTRAS=""
# The compiler is for prebatch's C kernels.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && pip install --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS}" \
    && rm -rf /src /var/lib/apt/lists
ENTRYPOINT ["/opt/apache/beam/boot"]
