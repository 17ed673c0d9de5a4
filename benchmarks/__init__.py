"""Speed and memory, measured against plain PyTorch, DTensor and hand-written code. Run `make bench`."""
