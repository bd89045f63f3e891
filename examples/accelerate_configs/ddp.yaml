# One machine, a copy of the model in each process. With no GPU, this runs the processes on the CPU.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
