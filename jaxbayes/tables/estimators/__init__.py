"""From columns to a fit, and to each group's estimates."""
