"""Where problems come from: data files and the columns in them."""
