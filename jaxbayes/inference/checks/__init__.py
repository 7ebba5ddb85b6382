"""How well a fitted prior predicts rows that it has not seen."""
