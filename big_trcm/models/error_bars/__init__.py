"""Standard errors of fills: what the model expects, corrected by what held-out cells show."""
