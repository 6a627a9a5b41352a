# jinfinity plan configs/one_gpu_70b.py hardware=h100 devices=1
"""A 70B Llama on one 80 GB GPU, with 200 GiB of RAM and about 1 TB of NVMe. Planned, never run."""

import ml_collections


def get_config():
    config = ml_collections.ConfigDict()
    config.model = "llama-70b"  # The shape alone. Give a hub name or a folder to fine-tune.
    config.steps = 1000
    config.batch_size = 8
    config.seq_len = 4096
    config.learning_rate = 1e-5
    config.warmup_steps = 40
    config.save_minutes = 60

    config.engine = engine = ml_collections.ConfigDict()
    engine.compute_dtype = "bfloat16"
    engine.micro_batches = 4
    engine.host_memory = "200GiB"
    engine.nvme_dir = ["/mnt/nvme0", "/mnt/nvme1"]
    return config
