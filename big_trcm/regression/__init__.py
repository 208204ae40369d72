"""Regression paths on wide data: LAR, the lasso, dgLARS and ridge."""
