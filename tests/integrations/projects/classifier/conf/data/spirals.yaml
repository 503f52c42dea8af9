_target_: src.data.Spirals
batch_size: 8
num_workers: 1
