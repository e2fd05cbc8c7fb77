"""GPU memory: copies, pools and CUDA IPC. Importing this loads nothing of CUDA."""
