# The paper's Table 2: ImageNet-1K against seven OOD sets, with the SWAG linear probe as the prior.
# Needs ImageNet's train and val in WordNet-id folders, and iNaturalist, SUN, Places, Textures,
# NINCO, OpenImage-O and SSB-hard, at the paths below or given by --train, --test and --ood.
# The paper's mean for pge-ed: AUROC 92.20, FPR95 31.19.

extends: imagenet-vit
priors:
  vit-b-16: {model: torchvision/vit_b_16.IMAGENET1K_SWAG_LINEAR_V1}
