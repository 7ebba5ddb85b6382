"""From estimates to tables, files and summaries."""
