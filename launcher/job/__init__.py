"""The Trainer and all that it runs. The only part of launcher that imports torch, and only once it is called."""
