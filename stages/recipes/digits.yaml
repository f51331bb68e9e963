# The embedded example: scikit-learn's handwritten digits. 0 to 5 are known; 6 to 9 and crops of
# two photographs are unknown. Its only download is the prior.

image_size: 70
effort: low
data:
  id: {train: datasets/digits-known.tar}
  ood: {digits: datasets/digits-unknown.tar, photos: datasets/photos.tar}
  near: [digits]
  test_share: 0.2
