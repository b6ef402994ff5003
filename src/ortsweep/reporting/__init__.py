"""What follows training: evaluation, pruning, the summary and the report."""
