# Weights, gradients, optimizer state and the reference are split over the GPUs.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: FSDP
num_machines: 1
num_processes: 4
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true
  fsdp_offload_params: false
  # A sharded state dict would leave no model that lm-eval or vLLM can load.
  fsdp_state_dict_type: FULL_STATE_DICT
