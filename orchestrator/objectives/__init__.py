"""What a model is trained to do. An objective owns its examples and its loss."""
