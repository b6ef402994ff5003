"""The two executors, which run a compiled graph behind one protocol."""
