#!/usr/bin/env bash
# A round of rejection sampling: sample, keep the best, train on them, compare with the base, export and serve.
# Hardware: one GPU, or a CPU. The last step needs the `vllm` or `serve` extra, and runs until Ctrl-C.
#   [OUT=FOLDER] bash examples/after/round.sh
set -euo pipefail
root=$(dirname "$0")/../..
out=${OUT:-output/round}
model=(--model HuggingFaceTB/SmolLM2-135M-Instruct --system "Reply with one word only.")
scored=(--external_plugins "$root/plugins/short_answer.py" --reward_funcs short_answer --max_new_tokens 12)
held_out=(--val_dataset "$root/examples/demo/val.jsonl")

# The data's own answers reach only the reward. The model trains on what it wrote itself.
swiftrl sample "${model[@]}" "${scored[@]}" --dataset "$root/examples/demo/train.jsonl" \
    --num_return_sequences 16 --n_best_to_keep 1 --reward_threshold 0.3 --output_format sft \
    --max_batch_size 128 --output_dir "$out" --output_file best.jsonl

swiftrl sft "${model[@]}" "${scored[@]}" "${held_out[@]}" --dataset "$out/best.jsonl" \
    --predict_with_generate true --learning_rate 5e-4 --num_train_epochs 3 --save_strategy epoch \
    --output_dir "$out/run" --add_version false

swiftrl compare --adapters "$out/run/last-checkpoint" "${scored[@]}" "${held_out[@]}" --output_dir "$out/comparison"
swiftrl export --adapters "$out/run/last-checkpoint" --to_ollama true --output_dir "$out/model"
exec swiftrl deploy --model "$out/model" --served_model_name round
