name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

# The tests on a real kubelet need Debian 12 with cgroup v1, which hosted runners lack.
# `.ci/run` runs everything on such a machine.
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt
      - run: rustup default 1.95
      - run: make lint test demo
      - run: make manifests && git diff --exit-code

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
