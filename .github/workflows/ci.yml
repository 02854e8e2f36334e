name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      # `make lint` takes actionlint from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
      - run: rustup default 1.95
      - run: make lint test demo
      - run: make manifests && git diff --exit-code

  e2e:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        kubernetes: ["1.30", "1.34"]
    env:
      KUBERNETES: ${{ matrix.kubernetes }}
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade and rollback scenarios build an earlier commit.
          fetch-depth: 0
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: rustup toolchain install 1.95 --profile minimal
      - run: rustup default 1.95
      # The rig needs root, and root needs this user's toolchain.
      - run: sudo env "PATH=$PATH" "HOME=$HOME" make e2e QUICK=1 "KUBERNETES=$KUBERNETES"

  packages:
    # The oldest glibc of the hosted runners.
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal
      - run: rustup default 1.95
      - run: make dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: target/dist

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: docker build -t gpushare-agent .
      - run: docker run --rm gpushare-agent --version
