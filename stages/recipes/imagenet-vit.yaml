# The paper's Table 1: ImageNet-1K against seven OOD sets, with torchvision's ViT-B/16 as the prior.
# Needs ImageNet's train and val in WordNet-id folders, and iNaturalist, SUN, Places, Textures,
# NINCO, OpenImage-O and SSB-hard, at the paths below or given by --train, --test and --ood.
# The paper's mean for pge-ce: AUROC 90.45, FPR95 40.04.

extends: paper
priors:
  vit-b-16: {model: torchvision/vit_b_16.IMAGENET1K_V1, frame: own}  # ImageNet's usual centre crop
data:
  id: {train: data/imagenet/train, test: data/imagenet/val}
  ood:
    inaturalist: data/inaturalist
    sun: data/sun
    places: data/places
    textures: data/textures
    ninco: data/ninco
    openimage-o: data/openimage-o
    ssb-hard: data/ssb-hard
  near: [ninco, ssb-hard]
  val_share: 0.01
  calibration_share: 0.01
  shard_size: 1024
