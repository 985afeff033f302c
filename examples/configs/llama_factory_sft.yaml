# swiftrl train examples/configs/llama_factory_sft.yaml [key=value ...]
# A LLaMA-Factory file, as that tool would take it.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
lora_target: all
dataset: capitals
dataset_dir: examples/configs
cutoff_len: 256
output_dir: output/llama-factory
overwrite_output_dir: true
per_device_train_batch_size: 4
learning_rate: 1e-3
num_train_epochs: 2.0
logging_steps: 1
