# swiftrl rlhf examples/configs/grpo.yaml [--flag value ...]
# Keys are flags. The rewards are plain functions in the styles of verl and TRL, and the data is a CSV file.
rlhf_type: grpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: examples/configs/capitals.csv
reward_funcs: [examples/configs/rewards.py:names_the_city, examples/configs/rewards.py:is_brief]
reward_weights: [1.0, 0.2]
per_device_train_batch_size: 16
max_completion_length: 16
learning_rate: 3e-4
max_steps: 10
logging_steps: 2
gradient_checkpointing: false
output_dir: output/capitals
