"""Source readers, the .pb shard format, sample order and batching."""
