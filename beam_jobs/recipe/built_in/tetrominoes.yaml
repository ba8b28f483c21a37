description: DeepMind's Tetrominoes with ISA's splits, from tetrominoes_train.tfrecords
source: multi_object
dataset: tetrominoes
image_size: [35, 35]
validation_examples: 100  # The first records of the file.
train_examples: 512  # The next ones, as in ISA's experiment; null takes all the rest.
attributes: false  # true, or a list of x, y, shape, color, visibility.
dialect: isa
preprocess: sparse_to_dense_annotation(max_instances=3)
online: tfds_image_to_tfds_video|video_from_tfds
stored_batch: 32
expected:
  examples: {train: 512, validation: 100}
