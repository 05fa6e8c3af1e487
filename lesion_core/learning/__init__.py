"""Split, balance, reduce, fuse, classify and evaluate."""
