"""Typed settings, their checks, and the sweep. The Snakefile imports this, so it imports nothing heavy."""
