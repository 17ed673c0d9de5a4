"""Moves buffers between ranks: in one process, or through MPI, torch.distributed or MindSpore."""
