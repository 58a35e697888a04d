apiVersion: v2
name: tiffin
description: A KV-cache store for LLM inference, with a node on every host
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
