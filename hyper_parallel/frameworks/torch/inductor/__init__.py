"""The backend "inductor" of `hp.compile`, which hands the runs of a tape to PyTorch's compiler.

`regions` decides what goes into one graph, `tracing` finds the graphs of its forward and backward passes, in which
the `operators` stand for communication, and `graphs` compiles and calls them.
"""
