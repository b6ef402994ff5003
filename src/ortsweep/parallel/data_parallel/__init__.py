"""Keeps replicas in step: summing gradients, ZeRO and compression."""
