"""Scaled dot-product attention: the rule for whole keys, and the ring for keys that are split by sequence."""
