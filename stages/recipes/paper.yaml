# PViT as the paper has it (arXiv 2410.20631): a small ViT from scratch, with the prior token at
# its input and plain cross-entropy. It needs labelled training images and, at this size, a GPU.
# The paper names Adam with a rate of 0.1 and a momentum; this uses AdamW at 0.001.

effort: low
train:
  trunk: scratch
  scratch: {width: 384, depth: 12, heads: 6, mlp_width: 768, patch_size: 16}
  epochs: 20
  batch_size: 256
  learning_rate: 0.001
  warmup: 0.25  # 5 of the 20 epochs
  weight_decay: 0.001
  frozen: 0
  patch_dropout: 0
  alpha: 0.1
  prior_dropout: 0
  viper_weight: 0
  logit_offset: 0
