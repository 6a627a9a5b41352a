"""Settings from ml_collections, gin and DeepSpeed files. Each library is loaded when needed."""
