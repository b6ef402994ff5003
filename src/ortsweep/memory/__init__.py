"""Predicts a trial's memory, and says whether it fits. The Snakefile imports this, so it loads no numpy or torch."""
