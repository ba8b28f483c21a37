description: DeepMind's Objects Room with ISA's splits, from objects_room_train.tfrecords
source: multi_object
dataset: objects_room
image_size: [64, 64]
validation_examples: 100  # The first records of the file.
train_examples: null  # All the rest.
dialect: isa
preprocess: sparse_to_dense_annotation(max_instances=10)
online: tfds_image_to_tfds_video|video_from_tfds
stored_batch: 32
expected:
  examples: {train: 999900, validation: 100}
