"""Tensor operations that know nothing of models or datasets: linear algebra, neighbor search and graphs."""
