"""Files and data sets, read as problems, preference pairs or demonstrations."""
