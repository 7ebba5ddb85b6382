"""Priors whose shape is learned: mixtures with many weights."""
