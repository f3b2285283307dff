# From the root of the checkout: docker build -f docker/Dockerfile -t frazil .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock build.rs ./
COPY benches/floor.rs benches/
COPY fuzz/target.rs fuzz/
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked && install -s target/release/frazil /frazil

# The C runtime and the public certificate authorities, and no shell.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /frazil /usr/local/bin/frazil
USER 65532:65532
WORKDIR /home/nonroot
# Only the probes and the metrics answer without the token. Set api.token, or fetch the one that Frazil makes:
#   docker cp CONTAINER:/tmp/frazil/api-token .
ENV FRAZIL_LISTEN=0.0.0.0:8083 FRAZIL_STATE_DIR=/tmp/frazil
EXPOSE 8083
ENTRYPOINT ["/usr/local/bin/frazil"]
CMD ["run"]
