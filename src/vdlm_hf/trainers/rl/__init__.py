"""The parts of latent TraceRL: rollouts, objectives and rewards."""
