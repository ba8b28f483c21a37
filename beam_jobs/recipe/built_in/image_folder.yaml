description: Your own images, as [SPLIT/]CLASS/FILE in a folder, tar or zip
source: image_folder
dialect: s4l
preprocess:
  default: resize(256, method=area)
  validation: resize_small(256)|central_crop(256)
  test: resize_small(256)|central_crop(256)
online:
  train: inception_crop|resize(224)|flip_lr|-1_to_1
  trainval: inception_crop|resize(224)|flip_lr|-1_to_1
  default: resize_small(256)|crop(224)|-1_to_1
