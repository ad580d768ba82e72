# Three images: --target plain, rdma or mpi. Build from the repository's root; see docs/containers.md.

# The first two must be the same release of Debian.
ARG BASE=docker.io/library/debian:bookworm-slim
ARG RUST=docker.io/library/rust:1-slim-bookworm


FROM ${RUST} AS wheel
RUN apt-get update && apt-get install -y --no-install-recommends \
        g++ libclang-dev libibverbs-dev libopenmpi-dev libucx-dev pkg-config python3-pip \
    && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN --mount=type=cache,target=/var/cache/tfwire \
    CARGO_HOME=/var/cache/tfwire/cargo CARGO_TARGET_DIR=/var/cache/tfwire/target \
    TF_NEED_VERBS=1 TF_NEED_UCX=1 TF_NEED_MPI=1 TF_NEED_ZMQ=1 \
    pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src


FROM ${BASE} AS tensorflow
ARG TENSORFLOW
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home tfwire
ENV PATH=/opt/venv/bin:$PATH
# Only x86-64 has a separate package for CPUs.
RUN if [ "$(uname -m)" = x86_64 ]; then package=tensorflow-cpu; else package=tensorflow; fi \
    && python3 -m venv /opt/venv && pip install --no-cache-dir "${TENSORFLOW:-$package==2.22.*}"


# The shim is compiled here, so that no image needs a compiler or a folder to write to.
FROM tensorflow AS shim
RUN apt-get update && apt-get install -y --no-install-recommends cmake g++ ninja-build \
    && rm -rf /var/lib/apt/lists/*
COPY --from=wheel /wheel /wheel
# By way of the cache, which spares the compiler when only Rust or Python has changed.
RUN --mount=type=cache,target=/var/cache/tfwire \
    pip install --no-cache-dir --no-deps --no-warn-script-location --root /staged /wheel/*.whl \
    && export TFWIRE_CACHE_DIR=/var/cache/tfwire PYTHONPATH="$(echo /staged/opt/venv/lib/*/site-packages)" \
    && python -m tfwire build && python -m tfwire build --in-package


FROM tensorflow AS plain
COPY --from=shim /staged/opt/venv /opt/venv
COPY examples/*.py /opt/tfwire/examples/
# A number, so that Kubernetes can tell that it is not root.
USER 1000
WORKDIR /home/tfwire
CMD ["tfwire", "info"]


FROM plain AS rdma
USER root
RUN apt-get update && apt-get install -y --no-install-recommends \
        ibverbs-providers ibverbs-utils libibverbs1 libucx0 \
    && rm -rf /var/lib/apt/lists/*
USER 1000


FROM plain AS mpi
USER root
RUN apt-get update && apt-get install -y --no-install-recommends openmpi-bin openssh-client \
    && rm -rf /var/lib/apt/lists/*
USER 1000
