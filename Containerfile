# For CUDA, choose a base that has NVRTC and NCCL, with a C library no older than the builder's:
#   podman build --build-arg BASE=docker.io/nvidia/cuda:13.0.0-runtime-ubuntu24.04 -t baton .
# A CUDA 13 base needs driver 580 on the host. For 570 or 575, choose 12.8.1.
ARG BASE=docker.io/library/debian:bookworm-slim

FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release

FROM ${BASE}
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates libucx0 \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --system --uid 10001 --create-home --home-dir /var/lib/baton baton
COPY --from=build /source/target/release/baton /source/target/release/baton-router \
     /source/target/release/baton-prefill /source/target/release/baton-decode /usr/bin/
USER 10001
ENV BATON_HOST=0.0.0.0 BATON_STATE_DIR=/var/lib/baton HF_HOME=/var/lib/baton/huggingface
EXPOSE 30001
CMD ["baton", "up"]
