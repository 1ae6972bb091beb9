"""The Wan transformer over ranks: the stock forward, on a share of the tokens."""
