apiVersion: v2
name: rollfarm
description: An environment farm for reinforcement learning
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
