apiVersion: v2
name: gpushare-agent
description: Lets several pods use one NVIDIA, AMD or Intel GPU
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
