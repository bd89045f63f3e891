# A small model from scratch, with GPT-2's tokenizer. Pass --dataset_name.
output_dir: runs/ssm-small
hidden_size: 256
num_hidden_layers: 4
max_position_embeddings: 256

learning_rate: 1.0e-3
max_steps: 5000
per_device_train_batch_size: 32
logging_steps: 100
save_steps: 1000
save_total_limit: 2
