"""Where each result lives, what it was made from, and whether it may be reused."""
