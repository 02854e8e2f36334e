FROM rust:1-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libudev-dev
WORKDIR /src
COPY . .
RUN cargo build --locked --release --bin gpushare-agent \
    && packaging/image-root target/release/gpushare-agent /image

# packaging/pack-image builds only this stage, from files that were cross-built.
FROM scratch
COPY --from=build /image /
ENV PATH=/usr/bin
ENTRYPOINT ["gpushare-agent"]
