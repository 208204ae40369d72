"""Users' formats and labels, in and out."""
