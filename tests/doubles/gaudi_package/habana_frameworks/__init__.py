"""Makes Gaudi's software look installed. tests/doubles/gaudi.py supplies its modules."""
