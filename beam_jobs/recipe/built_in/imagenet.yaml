description: ImageNet (ILSVRC 2012) from the official tars, class folders or the Kaggle download
source: imagenet
dialect: s4l
preprocess:
  # The whole photo is kept, so that random crops can reach all of it.
  default: resize(256, method=area)
  validation: resize_small(256)|central_crop(256)
online:
  train: inception_crop|resize(224)|flip_lr|-1_to_1
  trainval: inception_crop|resize(224)|flip_lr|-1_to_1
  default: resize_small(256)|crop(224)|-1_to_1
expected:
  classes: 1000
  examples: {train: 1281167, validation: 50000}
