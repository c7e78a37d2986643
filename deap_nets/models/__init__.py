"""Built-in models, and frozen backbones with their features."""
