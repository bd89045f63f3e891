"""The three models, and the layers that they share."""
