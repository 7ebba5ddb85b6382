"""Integrals over the line of a product of densities, with error control, for many rows at once.

`integrand` says what is integrated. `trapezoid` is a fast rule that accepts the easy rows, and
`sweep` an adaptive one for the rest, whose `panels` give quantiles by `inversion`. `driver` runs the
rules, `derivatives` differentiates the result, and `summaries` turns it into moments, tails and quantiles.
`scale_mixture` is a rule of its own, over the variance of a scale mixture of normals.
"""
