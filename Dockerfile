# An image with epbench and UCX, for amd64 or arm64. The project's tests neither build nor run it.
#
#   docker build -t epmesh .
#   docker run --rm --gpus all epmesh epbench doctor
#
# For RDMA, add: --network host --device /dev/infiniband --cap-add IPC_LOCK
FROM golang:1.26-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN make build

FROM debian:bookworm-slim
# Debian's UCX has no CUDA support, so rows for other hosts pass through pinned host memory.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libucx0 ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/bin/epbench /usr/local/bin/
# The kernels are in the binary, and NVIDIA's container runtime brings the driver and NVML.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["epbench", "doctor"]
