"""Each framework's tensor subclass, name table and local primitives."""
