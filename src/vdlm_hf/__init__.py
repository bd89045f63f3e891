"""Latent diffusion planners, Vec2Text renderers and soft-masked diffusion LMs for transformers."""
