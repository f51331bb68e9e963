"""Networks: images in, logits and features out. Priors, PViT and ViPER are all of this kind."""
