# DeepSpeed ZeRO-3. It needs the deepspeed extra.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 4
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  zero3_save_16bit_model: true
  offload_optimizer_device: none
  offload_param_device: none
  gradient_accumulation_steps: auto
  gradient_clipping: auto
