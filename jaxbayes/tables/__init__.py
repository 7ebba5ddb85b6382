"""From a table to a table. Only this package knows about files and data frames."""
