# One GPU: LoRA on a large model, or all weights of a small one.
# Where there are several, choose it with CUDA_VISIBLE_DEVICES.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: "NO"
num_machines: 1
num_processes: 1
