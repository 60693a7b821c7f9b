# @package hydra.launcher
# What each Slurm job asks for. Add your site's, such as hydra.launcher.partition=gpu hydra.launcher.gres=gpu:1.
cpus_per_task: 2
mem_gb: 4
timeout_min: 240
# A job that runs out of time is queued again, and goes on from its last epoch or batch.
max_num_timeout: 5
