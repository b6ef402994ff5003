"""The `.pb` shards that training reads."""
