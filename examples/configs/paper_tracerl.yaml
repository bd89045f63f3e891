# Latent TraceRL as the paper has it (section 3.5): PPO on a 0 or 1 reward, with noise on every slot and direction.
estimator: ppo
dense_reward: false
explore: all
exploration_directions: 0
antithetic: false
use_value_network: true
scale_rewards: batch
beta: 0.01
encoder_dtype: bfloat16
