"""Sources whose replies the model writes itself."""
