"""Records, rules on inputs, status, precision, and how work is spread over rows and compiled."""
