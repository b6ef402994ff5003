"""Compares the compiled model with its original, before any trial trains."""
