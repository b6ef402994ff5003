"""Starts ranks, passes on their logs and signals, and finds what made them fail."""
