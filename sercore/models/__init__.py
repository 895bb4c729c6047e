"""Network architectures: Emoception, ImageNet backbones and the baselines."""
