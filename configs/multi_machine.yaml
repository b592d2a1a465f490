# Start it on each machine, with that machine's rank and the address of the first. num_processes counts all machines' GPUs.
# accelerate launch --config_file configs/multi_machine.yaml --machine_rank 0 --main_process_ip ADDRESS recipes/bert_to_rbt3.py
compute_environment: LOCAL_MACHINE
mixed_precision: bf16
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
