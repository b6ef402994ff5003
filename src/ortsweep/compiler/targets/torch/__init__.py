"""Passes that fit a graph to the torch executor."""
