"""Predicts how fast each way of laying out a training job runs on a described cluster."""
