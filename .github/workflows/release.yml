name: Release

on:
  push:
    tags: ["v*"]

# Only `publish` may write, and it compiles nothing, so no crate's build script sees its token.
permissions:
  contents: read

jobs:
  tag:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: TAG="$GITHUB_REF_NAME" make check-tag

  macos:
    needs: tag
    runs-on: macos-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup toolchain install 1.95 --profile minimal --target x86_64-apple-darwin,aarch64-apple-darwin
      - run: rustup default 1.95
      - run: make dist-macos
      - uses: actions/upload-artifact@v4
        with: {name: macos, path: target/macos, if-no-files-found: error}

  build:
    needs: macos
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # Debian 12 sets the oldest glibc. Buildah and the check of the image make namespaces, which
    # Docker allows only to a privileged container.
    container:
      image: rust:1.95-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {name: macos, path: target/macos}
      - uses: anchore/sbom-action/download-syft@v0
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: make release REGISTRY="ghcr.io/$GITHUB_REPOSITORY_OWNER" HOMEPAGE="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: target/dist, if-no-files-found: error}

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {name: dist, path: target/dist}
      - name: Log in
        env:
          TOKEN: ${{ github.token }}
        run: |
          scripts/install-deps skopeo helm
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - run: make publish
      - name: Make the release's page
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release create "$GITHUB_REF_NAME" target/dist/* --verify-tag \
            --notes "See the [changelog]($GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$GITHUB_REF_NAME/CHANGELOG.md)."
