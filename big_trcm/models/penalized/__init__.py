"""A matrix fitted by penalized likelihood: the closed form, the L1 penalty, and the named methods."""
