"""The module paths that sbatch scripts of version 0.1.0 name. A queued job may still run them."""
