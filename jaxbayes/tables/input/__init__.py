"""From a file or a data frame to cells under a header."""
