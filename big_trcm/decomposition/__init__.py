"""Low-rank decompositions, and completion by them."""
