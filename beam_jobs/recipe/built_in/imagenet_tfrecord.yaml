description: ImageNet from classic TFRecord shards, in S4L's splits train, val, trainval and test
source: imagenet_tfrecord
val_shards: null  # The last training shards make `val`: by default 40 of every 1,024, and at least one.
label_offset: null  # The first class's number in the records: by default 1, or 0 under TFDS's feature names.
class_count: 1000  # A `classes` file overrides it.
unions:
  trainval: [train, val]
dialect: s4l
preprocess:
  default: resize(256, method=area)
  test: resize_small(256)|central_crop(256)
online:
  default: inception_crop|resize(224)|flip_lr|-1_to_1
  val: resize_small(256)|crop(224)|-1_to_1
  test: resize_small(256)|crop(224)|-1_to_1
expected:
  # How many of the 1,281,167 training images fall to `val` depends on the program that wrote the shards.
  examples: {train: null, val: null, trainval: 1281167, test: 50000}
