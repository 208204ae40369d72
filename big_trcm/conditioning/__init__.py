"""What follows from known parameters: conditional means, draws, densities and sphering."""
