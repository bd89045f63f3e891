"""One trainer per stage, each with its arguments."""
