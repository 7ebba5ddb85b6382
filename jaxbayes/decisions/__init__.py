"""From posteriors to decisions: totals, ranks, hits and expected losses."""

from jaxbayes.decisions.hits import Hits, population_mean
from jaxbayes.decisions.loss import expected_loss
from jaxbayes.decisions.ranks import Ranks
from jaxbayes.decisions.total import Total

__all__ = ["Hits", "Ranks", "Total", "expected_loss", "population_mean"]
