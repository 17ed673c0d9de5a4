"""The hyper-parallel command."""
