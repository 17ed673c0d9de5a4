"""Sharding whole models: plans, gradients, optimizers and checkpoints."""
