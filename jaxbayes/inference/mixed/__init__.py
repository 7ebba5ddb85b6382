"""Linear mixed models: crossed and nested factors, slopes and covariates."""
