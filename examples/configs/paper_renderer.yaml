# The paper's renderer (section 3.6, appendix E). Pass the trained planner as --model_name_or_path.
renderer_context: false
renderer_backbone: google-t5/t5-large
encoder_dtype: bfloat16
repeat_tokens: 16
paper_noise: 0.01
corrector_share: 0.5
per_device_train_batch_size: 32
