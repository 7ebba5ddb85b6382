"""A `Model` record for each kind of data. Their modules import lazily, as `--help` lists the records."""
