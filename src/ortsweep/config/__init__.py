"""Typed settings and their checks. The Snakefile imports this, so it imports nothing heavy."""
