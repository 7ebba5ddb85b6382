"""What a user can ask for. Nothing here imports JAX or Polars, so `--help` is quick."""
