# The paper's planner (appendix E). It gives no optimiser, batch size or run length: those here are ours.
# The encoder is gated: accept its licence on the Hub first. It stays out of checkpoints.
encoder: meta-llama/Meta-Llama-3-8B-Instruct
encoder_dtype: bfloat16
store_encoder: false
pooling: mean
hidden_size: 2048
intermediate_size: 4096
num_hidden_layers: 22
num_attention_heads: 32
num_key_value_heads: 4
num_slots: 32
max_span_chars: 400
suffix_mask_share: 0.0
per_device_train_batch_size: 16
learning_rate: 3.0e-4
