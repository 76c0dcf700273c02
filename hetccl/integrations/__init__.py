"""Adapters for training frameworks. Each imports its framework, which hetccl does not need."""
