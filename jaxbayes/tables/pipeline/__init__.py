"""The stages in order: for a new fit, for a saved one, and for a file that is larger than memory."""
