"""The ranks of a `fit` stay equal, whatever else it does, or are stopped with the cause."""
