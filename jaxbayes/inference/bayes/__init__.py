"""Two-stage priors (F3.1): the hyperparameters are integrated out on a grid, without sampling."""
