"""What each shard computes and exchanges, free of any framework."""
