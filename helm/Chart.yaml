apiVersion: v2
name: inference-sim
description: A GPU-free stand-in for vLLM
version: 0.1.0
appVersion: 0.1.0
