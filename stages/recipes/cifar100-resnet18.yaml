# The paper's Table 3: CIFAR-100 against six OOD sets, with a ResNet-18 as the prior.
# CIFAR, SVHN and DTD are downloaded; Places, LSUN and iSUN must lie at the paths below.
# The paper's prior was trained on CIFAR-100. Here a head is fitted on an ImageNet ResNet-18,
# unless priors.prior.weights names weights of your own.
# The paper's mean for pge-ce: AUROC 79.25, FPR95 79.77.

extends: cifar100-vit
priors:
  prior: {model: timm/resnet18.a1_in1k}
