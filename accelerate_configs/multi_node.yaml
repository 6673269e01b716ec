# FSDP2 on two machines with eight GPUs each, which must all see the output folder.
# Run on each with its --machine_rank, and the first one's address as --main_process_ip.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: FSDP
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true
  fsdp_offload_params: false
  # A sharded state dict would leave no model that lm-eval or vLLM can load.
  fsdp_state_dict_type: FULL_STATE_DICT
