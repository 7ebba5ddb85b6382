"""Posteriors under a known prior: in closed form, by quadrature, and for mixtures."""
