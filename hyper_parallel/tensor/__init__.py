"""The distributed tensor, its redistribution, and the dispatch of ops on it."""
