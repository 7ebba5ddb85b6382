"""Plug-in fits: the prior that maximises the marginal likelihood, or matches moments."""
