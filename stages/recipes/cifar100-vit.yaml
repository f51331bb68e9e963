# The paper's Table 3: CIFAR-100 against six OOD sets, with a ViT as the prior.
# CIFAR, SVHN and DTD are downloaded; Places, LSUN and iSUN must lie at the paths below.
# The paper's prior was fine-tuned on CIFAR-100. Here a head is fitted on an ImageNet ViT-B/16,
# unless priors.prior.weights names weights of your own.
# The paper's mean for pge-ce: AUROC 85.42, FPR95 65.04.

extends: paper
priors:
  prior: {model: timm/vit_base_patch16_224.augreg2_in21k_ft_in1k, frame: own}
data:
  id: {train: datasets/cifar100-train.tar, test: datasets/cifar100-test.tar}
  ood:
    cifar10: datasets/cifar10-test.tar
    textures: datasets/dtd-test.tar
    svhn: datasets/svhn-test.tar
    places: data/places
    lsun: data/lsun
    isun: data/isun
  near: [cifar10]
  val_share: 0.04
  calibration_share: 0.04
