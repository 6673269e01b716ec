# LoRA on one 80 GB GPU. docs/training.md works out the memory.
model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
questions: mathlogic
use_peft: true
lora_r: 64
lora_alpha: 16
# An adapter needs a higher rate than whole weights. Ten times is a rule of thumb, not tuned here.
learning_rate: 1.0e-5
# Passes of 8 peak at about 40 GB. On a card of 40 GB, use 2.
per_device_train_batch_size: 8
vllm_gpu_memory_utilization: 0.5
vllm_enable_sleep_mode: true
