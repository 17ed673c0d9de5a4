"""`transformers`, PEFT and `Trainer` on a mesh. This needs the `hf` extra."""
