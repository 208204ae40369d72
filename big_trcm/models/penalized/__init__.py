"""A matrix by penalized likelihood: the closed form, the L1 penalty, the named methods."""
