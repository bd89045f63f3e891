# `vdlm train` on E2E. Corrections did not help on its development set, so the hypothesizer gets every step.
corrector_share: 0.0
flow_head: true
# A third more than the default, and still within an hour on two cores.
max_steps: 4700
