apiVersion: v2
name: gpushare-agent
description: Lets several pods use one NVIDIA, AMD or Intel GPU
type: application
# `make dist` puts in the version from Cargo.toml.
version: 0.0.0
appVersion: dev
kubeVersion: ">=1.26.0-0"
