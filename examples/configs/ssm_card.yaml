# The S-SM model card's fine-tuning: SLERP feedback with a learned λ, on OpenWebText.
model_name_or_path: kuleshov-group/mdlm-owt
dataset_name: Skylion007/openwebtext
output_dir: runs/ssm-card

feedback: slerp
feedback_lambda: learned  # The card's other regime is 0.3.
feedback_top_k: 3
karcher_iterations: 3
feedback_probability: 0.8
feedback_min_time: 0.2
feedback_max_time: 0.8

learning_rate: 3.0e-4  # As on the card. The authors' launcher has 3.0e-5.
lambda_learning_rate: 1.0e-2
warmup_steps: 200
max_steps: 5000
ema_decay: 0.9999
# 512 rows a step on one device. Divide the accumulation by the number of devices.
per_device_train_batch_size: 16
gradient_accumulation_steps: 32
logging_steps: 50
save_steps: 500
save_total_limit: 2
