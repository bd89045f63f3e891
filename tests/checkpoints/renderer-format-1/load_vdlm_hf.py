"""Points `trust_remote_code=True` at the installed vdlm_hf package, which holds the model's code."""

from vdlm_hf import Vec2TextConfig, Vec2TextCorrector
