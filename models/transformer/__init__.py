"""The sequence-parallel Wan transformer: each rank runs the stock forward on its shard of the tokens."""
