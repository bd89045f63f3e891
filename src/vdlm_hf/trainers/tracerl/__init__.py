"""Post-training from rewards: the trainer, its three estimators, and what they share."""
