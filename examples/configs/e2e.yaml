# The paper's renderer on E2E, with a flow head for varied texts. The defaults score higher, and need no file.
renderer_context: false
# Corrections did not help on the development set, so the hypothesizer gets every step.
corrector_share: 0.0
flow_head: true
# A third more than the default, and still within an hour on two cores.
max_steps: 4700
