"""Pipelines: a model on stages, and the schedules that keep all of them busy."""
