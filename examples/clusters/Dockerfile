# UNTESTED: this has not been built. From the repository's root:
#
#   docker build -f examples/clusters/Dockerfile --build-arg BASE_IMAGE=IMAGE -t train:1 .
#
# IMAGE is based on Debian or Ubuntu, and has pip and PyTorch 2.11 or newer.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ libabsl-dev libxxhash-dev \
 && rm -rf /var/lib/apt/lists/*

WORKDIR /src/stepwatch
COPY pyproject.toml CMakeLists.txt README.md ./
COPY cmake cmake
COPY csrc csrc
COPY python python
# `setup` builds the adapter for the image's torch now, so that no job has to. It needs no GPU.
RUN pip install --no-cache-dir ".[s3]" && stepwatch setup

WORKDIR /job
COPY examples/clusters/train.py ./
