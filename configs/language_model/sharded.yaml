# The demo's model under FSDP. With params.width=1024 params.depth=16 params.heads=16 it has 200 M parameters.
extends: demo.yaml
train: {parallel: fsdp}
