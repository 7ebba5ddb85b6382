"""The posterior mean as a score or a mode, and the filter that is built on it."""
