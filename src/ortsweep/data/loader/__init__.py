"""From shards to the batches of an update: the order of samples, and the inputs of the graph."""
