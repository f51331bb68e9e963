# The embedded example: scikit-learn's handwritten digits. 0 to 5 are known; 6 to 9 and crops of
# two photographs are unknown. Its only download is the prior.

# Seeds the splits, the training and the intervals.
seed: 0

# Input size of every network. Unset: each uses its own, and DINOv2 uses 224.
image_size: 70

# Trades time for detection. `low` tries no optional prior, and trains once. `medium` tries the
# smaller ones, and rehearses the training. `high` tries them all, and may train longer. `auto` is
# `high` on a CUDA GPU, and else `medium`.
effort: "low"

# The images: folders, archives, WebDataset shards or lists.
data:
  # Paths of the known images. Without `test`, it is cut from `train`. Without `train`, the priors'
  # own heads are evaluated. Each takes a path or a list of paths; after changing a path into a
  # list, run `pipeline pack` once, which updates dvc.yaml.
  id:
    train: "datasets/digits-known.tar"
  # Optional OOD test sets, as NAME: PATH. Use {} for none.
  ood:
    digits: "datasets/digits-unknown.tar"
    photos: "datasets/photos.tar"
  # The OOD sets that resemble the known images. The others then count as far.
  near: ["digits"]
  # Data sets that `pipeline fetch` writes to datasets/NAME.tar, for use as paths above.
  fetch: ["digits-known", "digits-unknown", "photos"]
  # The folder that the paths in image lists start from. Unset: each list's own folder.
  root: null
  # How many levels of folders name a class. At 2, Fruit/Apple/1.jpg has the class Fruit/Apple.
  class_depth: 1
  # Whether near-copies are found from their pixels and kept in one split. Identical files and a
  # list's `group` column are grouped either way.
  find_copies: true
  # Set this if your own classifier was not trained on the training images. They can then set the
  # threshold, and no test images are needed.
  new_to_priors: false
  # Share of the training images that chooses the head's penalty and the detector.
  val_share: 0.1
  # Share of the training images that sets the threshold. Unset: a tenth, or up to a quarter to
  # reach 45 images. It always grows to what the rate needs. Setting it also keeps a small data set
  # from being cross-fitted.
  calibration_share: null
  # Share of the training images that becomes `test` when no test images are given.
  test_share: 0.2
  # Images in a shard, and so rows in a Zarr chunk.
  shard_size: 256
  # Share of a source's images that may be unreadable before `pack` stops.
  max_unreadable: 0.1

# The frozen networks, by the name that they get in the results.
priors:
  dinov2-s:
    # timm/NAME, torchvision/ARCHITECTURE[.WEIGHTS], transformers/REPO, or for a function that
    # returns your classifier factory/FILE.py:FUNCTION.
    model: "timm/vit_small_patch14_dinov2.lvd142m"
    # The least `effort` at which it is tried on a sample. It is then used only if it helps. Unset:
    # it is always used.
    try_at: null
    # A local .safetensors, .pt or .pth state dict, in place of the published weights.
    weights: null
    # The head's class names in order, a text file with one a line, or `numbers` for 0, 1, 2...
    # Unset: the model's own, or for your own weights the sorted class folders.
    classes: null
    # Whether the model's head is used where it covers your classes. If not, one is fitted.
    own_head: true
    # Input size in pixels. Unset: `image_size`, or else the model's own.
    size: null
    # How an image becomes a square: `crop` its centre, `squash` it, `pad` it, or the model's `own`
    # way. `auto` shows the whole frame, unless the model's own head is used.
    frame: "auto"
    # The resizing filter, such as `bilinear` or `bicubic`. Unset: the model's own.
    interpolation: null
    # Share of the shorter side that the centre crop keeps. Unset: the model's own.
    crop: null
    # Channel means on a scale of 0 to 1. Unset: the model's own.
    mean: null
    # Channel deviations on a scale of 0 to 1. Unset: the model's own.
    std: null
  dinov2-b:
    # timm/NAME, torchvision/ARCHITECTURE[.WEIGHTS], transformers/REPO, or for a function that
    # returns your classifier factory/FILE.py:FUNCTION.
    model: "timm/vit_base_patch14_dinov2.lvd142m"
    # The least `effort` at which it is tried on a sample. It is then used only if it helps. Unset:
    # it is always used.
    try_at: "medium"
    # A local .safetensors, .pt or .pth state dict, in place of the published weights.
    weights: null
    # The head's class names in order, a text file with one a line, or `numbers` for 0, 1, 2...
    # Unset: the model's own, or for your own weights the sorted class folders.
    classes: null
    # Whether the model's head is used where it covers your classes. If not, one is fitted.
    own_head: false
    # Input size in pixels. Unset: `image_size`, or else the model's own.
    size: null
    # How an image becomes a square: `crop` its centre, `squash` it, `pad` it, or the model's `own`
    # way. `auto` shows the whole frame, unless the model's own head is used.
    frame: "auto"
    # The resizing filter, such as `bilinear` or `bicubic`. Unset: the model's own.
    interpolation: null
    # Share of the shorter side that the centre crop keeps. Unset: the model's own.
    crop: null
    # Channel means on a scale of 0 to 1. Unset: the model's own.
    mean: null
    # Channel deviations on a scale of 0 to 1. Unset: the model's own.
    std: null
  vit-s-21k:
    # timm/NAME, torchvision/ARCHITECTURE[.WEIGHTS], transformers/REPO, or for a function that
    # returns your classifier factory/FILE.py:FUNCTION.
    model: "timm/vit_small_patch16_224.augreg_in21k"
    # The least `effort` at which it is tried on a sample. It is then used only if it helps. Unset:
    # it is always used.
    try_at: "medium"
    # A local .safetensors, .pt or .pth state dict, in place of the published weights.
    weights: null
    # The head's class names in order, a text file with one a line, or `numbers` for 0, 1, 2...
    # Unset: the model's own, or for your own weights the sorted class folders.
    classes: null
    # Whether the model's head is used where it covers your classes. If not, one is fitted.
    own_head: false
    # Input size in pixels. Unset: `image_size`, or else the model's own.
    size: null
    # How an image becomes a square: `crop` its centre, `squash` it, `pad` it, or the model's `own`
    # way. `auto` shows the whole frame, unless the model's own head is used.
    frame: "auto"
    # The resizing filter, such as `bilinear` or `bicubic`. Unset: the model's own.
    interpolation: null
    # Share of the shorter side that the centre crop keeps. Unset: the model's own.
    crop: null
    # Channel means on a scale of 0 to 1. Unset: the model's own.
    mean: null
    # Channel deviations on a scale of 0 to 1. Unset: the model's own.
    std: null
  dinov2-l:
    # timm/NAME, torchvision/ARCHITECTURE[.WEIGHTS], transformers/REPO, or for a function that
    # returns your classifier factory/FILE.py:FUNCTION.
    model: "timm/vit_large_patch14_dinov2.lvd142m"
    # The least `effort` at which it is tried on a sample. It is then used only if it helps. Unset:
    # it is always used.
    try_at: "high"
    # A local .safetensors, .pt or .pth state dict, in place of the published weights.
    weights: null
    # The head's class names in order, a text file with one a line, or `numbers` for 0, 1, 2...
    # Unset: the model's own, or for your own weights the sorted class folders.
    classes: null
    # Whether the model's head is used where it covers your classes. If not, one is fitted.
    own_head: false
    # Input size in pixels. Unset: `image_size`, or else the model's own.
    size: null
    # How an image becomes a square: `crop` its centre, `squash` it, `pad` it, or the model's `own`
    # way. `auto` shows the whole frame, unless the model's own head is used.
    frame: "auto"
    # The resizing filter, such as `bilinear` or `bicubic`. Unset: the model's own.
    interpolation: null
    # Share of the shorter side that the centre crop keeps. Unset: the model's own.
    crop: null
    # Channel means on a scale of 0 to 1. Unset: the model's own.
    mean: null
    # Channel deviations on a scale of 0 to 1. Unset: the model's own.
    std: null
  vit-b-21k:
    # timm/NAME, torchvision/ARCHITECTURE[.WEIGHTS], transformers/REPO, or for a function that
    # returns your classifier factory/FILE.py:FUNCTION.
    model: "timm/vit_base_patch16_224.augreg_in21k"
    # The least `effort` at which it is tried on a sample. It is then used only if it helps. Unset:
    # it is always used.
    try_at: "high"
    # A local .safetensors, .pt or .pth state dict, in place of the published weights.
    weights: null
    # The head's class names in order, a text file with one a line, or `numbers` for 0, 1, 2...
    # Unset: the model's own, or for your own weights the sorted class folders.
    classes: null
    # Whether the model's head is used where it covers your classes. If not, one is fitted.
    own_head: false
    # Input size in pixels. Unset: `image_size`, or else the model's own.
    size: null
    # How an image becomes a square: `crop` its centre, `squash` it, `pad` it, or the model's `own`
    # way. `auto` shows the whole frame, unless the model's own head is used.
    frame: "auto"
    # The resizing filter, such as `bilinear` or `bicubic`. Unset: the model's own.
    interpolation: null
    # Share of the shorter side that the centre crop keeps. Unset: the model's own.
    crop: null
    # Channel means on a scale of 0 to 1. Unset: the model's own.
    mean: null
    # Channel deviations on a scale of 0 to 1. Unset: the model's own.
    std: null

# How PViT and ViPER are trained.
train:
  # What to train: `pvit`, and `viper`, a plain ViT with the position-shuffle objective.
  networks: ["pvit"]
  # The prior whose logits PViT reads. Unset: the first, or the best in the rehearsal if some have
  # `try_at`.
  prior: null
  # Where the weights start: a prior's name, `scratch`, timm/NAME, or `prior` for `train.prior` or
  # else the first. DINOv2-S stands in for a prior that is no plain timm ViT.
  trunk: "prior"
  # Passes over the training images; 0 trains nothing. Unset: the rehearsal chooses.
  epochs: null
  # Images in a step, over all processes together. Unset: 16, and up to 256 for many images.
  batch_size: null
  # AdamW's peak rate. It rises linearly, then falls linearly to zero. Unset: the rehearsal chooses.
  learning_rate: null
  # Share of the steps over which the rate rises.
  warmup: 0.1
  # AdamW's decay of the weight matrices.
  weight_decay: 0.01
  # Share of a pretrained trunk's blocks that stay fixed. The prior token enters after them. Unset:
  # the rehearsal chooses.
  frozen: null
  # Share of the patches that the trained blocks do not see in a step.
  patch_dropout: 0.5
  # Whether PViT gets the prior token. Without it, it is a plain ViT.
  prior_token: true
  # Scale of the prior token.
  alpha: 0.1
  # Share of the training rows whose prior token is blanked, so that PViT reads the image.
  prior_dropout: 0.5
  # Weight of the loss that asks for uniform predictions on position-shuffled images.
  viper_weight: 0.5
  # Share of each batch that is also shown shuffled.
  viper_share: 0.25
  # Multiplies a pretrained trunk's logits at the start. A PViT that starts less sure than its prior
  # gives better `ed` and `kl` guidance.
  logit_scale: 0.5
  # Added to all logits at the start. It changes no prediction, but keeps the `ed` guidance from
  # being the distance between two nearly equal vectors.
  logit_offset: 10.0
  # The size of a trunk that is trained from scratch.
  scratch:
    # Width of a token.
    width: 384
    # Number of blocks.
    depth: 12
    # Attention heads in a block.
    heads: 6
    # Hidden width of a block's MLP.
    mlp_width: 768
    # Side of a patch in pixels.
    patch_size: 16

# How detectors are compared.
score:
  # The detectors in the table, such as `knn`, `knn(k=5)`, `mine.py:Nearness` or `pytorch-
  # ood:ViM(d=64)`. Unset: all that suit each network.
  detectors: null
  # The one guidance that is shown, and that leads metrics.json. Unset: all three.
  guidance: null
  # Most training rows that the neighbour detectors keep.
  bank_size: 200000
  # Resamples behind each 95% interval.
  bootstrap: 1000

# The detector that is deployed.
bundle:
  # `auto`, or NETWORK/DETECTOR such as pvit/pge-ed, or several joined by +. DETECTOR is written as
  # in `score.detectors`.
  detector: "auto"
  # Share of known images that may be called unknown. `detect` can override it.
  false_alarm_rate: 0.05
  # Folders or files of unknown images to teach the bundle, as for `teach --unknown`.
  unknown: []
  # Class folders of known images to teach the bundle, as for `teach --known`.
  known: []
  # CSV files of marks from the review page, as for `teach --labels`.
  labels: []

# How work uses the machine. A change here makes nothing stale.
runtime:
  # `auto` (CUDA, then MPS, then the CPU) or a torch device.
  device: "auto"
  # `auto` takes bfloat16 where the hardware computes in it. Heads stay in float32.
  precision: "auto"
  # What runs the networks on a CPU. `auto` takes OpenVINO where a job repays its start.
  backend: "auto"
  # Images in an inference batch. Unset: chosen for the device.
  batch_size: null
  # Workers that decode images. Unset: chosen from the number of cores.
  workers: null
  # Processes, one a GPU, that `precompute-priors`, `train` and `predict` start by torchrun.
  processes: 1
