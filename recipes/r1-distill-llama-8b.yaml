# The paper's run, for four 80 GB GPUs under accelerate_configs/fsdp2.yaml.
# Its other settings are FARLConfig's defaults. docs/training.md works out the memory.
model_name_or_path: deepseek-ai/DeepSeek-R1-Distill-Llama-8B
questions: mathlogic
per_device_train_batch_size: 4
# Each GPU's vLLM gives its memory back while the model trains.
vllm_gpu_memory_utilization: 0.4
vllm_enable_sleep_mode: true
# Reduce the gradients at every pass, or each GPU would hold a whole copy of them.
accelerator_config:
  gradient_accumulation_kwargs:
    sync_each_batch: true
# A checkpoint is about 160 GB. This saves twice in each epoch of 42 steps.
save_steps: 21
save_total_limit: 1
