"""What a model is: its family, its shape, its tensors, and one decoder that every runtime of ours is built from."""
