"""From cells to checked columns, one for each role that the model reads."""
