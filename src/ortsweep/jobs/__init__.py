"""What the workflow's rules run. Each takes a trial, and hands every component the part of it that it needs."""
