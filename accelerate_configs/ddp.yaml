# A whole copy of the model on each GPU. Set their number with --num_processes.
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
