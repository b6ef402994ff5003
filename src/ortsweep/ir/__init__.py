"""The graphs and records that the compiler and the executors share, and tools to edit them."""
